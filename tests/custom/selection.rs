//! Tests the selection of reflectors, namespaces and objects.

use harness::objects::{namespace, namespaced, node, pod, service, with};
use harness::{CONTIV, Ksr, Tenant, V1};
use serde_json::{Value, json};

use crate::support::*;

async fn reflector_names(ksr: &Ksr) -> Vec<String> {
    let status = ksr.status().await;
    status["reflectors"].as_array().unwrap().iter().map(|each| each["name"].as_str().unwrap().to_owned()).collect()
}

fn labelled(object: Value, labels: Value) -> Value {
    with(object, json!({"metadata": {"labels": labels}}))
}

async fn second_namespace(tenant: &Tenant) -> String {
    let name = format!("{}-too", tenant.namespace);
    tenant.kube.create(&namespace(&name)).await;
    name
}

#[tokio::test]
async fn a_reflector_that_is_off_neither_writes_nor_sweeps() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    tenant.kube.create(&service(&tenant.namespace, "web")).await;
    tenant.store.put(&format!("{V1}services/left/over"), "x").await;
    let ksr = tenant.ksr_with("schemas: [v1]\nresources: {services: false, endpoints: true}").spawn();
    ksr.wait_until_leading().await;
    assert_eq!(reflector_names(&ksr).await, ["v1/pods", "v1/endpointslices", "v1/endpoints", "v1/networkpolicies"]);
    assert_eq!(tenant.store.count(&format!("{V1}pods/")).await, 1);
    assert_eq!(tenant.store.keys(&format!("{V1}services/")).await, ["left/over"]);
}

#[tokio::test]
async fn a_list_of_namespaces_needs_only_roles() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let first = &tenant.namespace;
    let second = &second_namespace(&tenant).await;
    kube.create(&namespaced("v1", "ServiceAccount", first, "ksr", json!({}))).await;
    for namespace in [first, second] {
        let rbac = |kind, rest| namespaced("rbac.authorization.k8s.io/v1", kind, namespace, "ksr", rest);
        let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["list", "watch"]});
        let subject = json!({"kind": "ServiceAccount", "namespace": first, "name": "ksr"});
        kube.create(&rbac("Role", json!({"rules": [rule]}))).await;
        kube.create(&rbac("RoleBinding", json!({"roleRef": {"kind": "Role", "name": "ksr"}, "subjects": [subject]})))
            .await;
    }
    kube.create(&pod(first, "listed")).await;
    kube.create(&config_map(&tenant, "listed", json!({}))).await;
    let kubeconfig = tenant.api.kubeconfig_for(json!({"token": tenant.api.token(first, "ksr").await}), tenant.api.port);
    let yaml = format!(
        "schemas: [contiv, v1]\nnamespaces: {{include: [{first}, {second}]}}\n\
         custom: [{{name: things, resource: configmaps, prefix: {PREFIX}}}]"
    );
    let ksr = tenant.ksr().config(&yaml).env("KSR_KUBECONFIG", kubeconfig).spawn();
    ksr.wait_until_leading().await;

    kube.create(&pod(second, "watched")).await;
    let mut pods = [format!("{first}/listed"), format!("{second}/watched")];
    pods.sort();
    wait_for_keys(&tenant.store, &format!("{V1}pods/"), &[&pods[0], &pods[1]]).await;
    assert_eq!(tenant.store.keys(PREFIX).await, [format!("{first}/listed")]);
}

#[tokio::test]
async fn an_excluded_namespace_loses_its_keys_at_the_next_start() {
    let tenant = Tenant::start(KSR).await;
    let kept = &tenant.namespace;
    let dropped = &second_namespace(&tenant).await;
    let mut keys = Vec::new();
    for namespace in [kept, dropped] {
        tenant.kube.create(&pod(namespace, "web")).await;
        keys.push([format!("{V1}pods/{namespace}/web"), format!("{V1}namespaces/{namespace}")]);
    }
    let launch = |yaml: &str| tenant.ksr().config(yaml).args(&["--schema=v1", "--resources=pods,namespaces"]);
    let mut ksr = launch("namespaces: {}").spawn();
    for key in keys.concat() {
        tenant.store.wait_for(&key).await;
    }
    ksr.terminate().await;

    let ksr = launch(&format!("namespaces: {{exclude: [{dropped}]}}")).spawn();
    ksr.wait_until_leading().await;
    let stored = tenant.store.all(V1).await;
    assert!(keys[0].iter().all(|key| stored.contains_key(key)));
    assert!(!keys[1].iter().any(|key| stored.contains_key(key)));
}

#[tokio::test]
async fn an_object_that_leaves_the_selectors_loses_its_key() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let pods = format!("{V1}pods/{}/", tenant.namespace);
    let placed = |name, tier, node| {
        with(labelled(pod(&tenant.namespace, name), json!({"tier": tier})), json!({"spec": {"nodeName": node}}))
    };
    let [both, wrong_label, wrong_field] =
        [placed("a", "web", "n1"), placed("b", "db", "n1"), placed("c", "web", "n2")];
    for pod in [&both, &wrong_label, &wrong_field] {
        kube.create(pod).await;
    }
    let launch = |selectors| tenant.ksr_with(&format!("schemas: [v1]\nresources: {{pods: {{{selectors}}}}}"));
    let mut ksr = launch("label-selector: tier=web, field-selector: spec.nodeName=n1").spawn();
    ksr.wait_until_leading().await;
    assert_eq!(store.keys(&pods).await, ["a"]);

    kube.label(&both, "tier", "db").await;
    kube.label(&wrong_label, "tier", "web").await;
    wait_for_keys(store, &pods, &["b"]).await;

    ksr.terminate().await;
    let _ksr = launch("field-selector: spec.nodeName=n2").spawn();
    wait_for_keys(store, &pods, &["c"]).await;
}

#[tokio::test]
async fn a_custom_reflector_has_a_selection_of_its_own() {
    let tenant = Tenant::start(KSR).await;
    let elsewhere = second_namespace(&tenant).await;
    for (namespace, name, tier) in
        [(&elsewhere, "a", "web"), (&elsewhere, "b", "db"), (&elsewhere, "c", "web"), (&tenant.namespace, "d", "web")]
    {
        let object = namespaced("v1", "ConfigMap", namespace, name, json!({}));
        tenant.kube.create(&labelled(object, json!({"tier": tier}))).await;
    }
    let selection = json!({
        "namespaces": {"include": [elsewhere]}, "label-selector": "tier=web", "field-selector": "metadata.name!=c",
    });
    let ksr = reflect(&tenant, "configmaps", selection).spawn();
    ksr.wait_until_leading().await;
    assert_eq!(tenant.store.keys(PREFIX).await, [format!("{elsewhere}/a")]);
}

#[tokio::test]
async fn a_selector_that_the_server_refuses_sweeps_nothing() {
    let tenant = Tenant::start(KSR).await;
    tenant.store.put(&format!("{V1}pods/left/over"), "x").await;
    let mut ksr = tenant.ksr_with("schemas: [v1]\nresources: {pods: {field-selector: spec.colour=red}}").spawn();
    ksr.wait_for_state("v1/pods", "failed").await;
    ksr.wait_for_state("v1/services", "synced").await;
    assert_says(&ksr.reflector("v1/pods").await["reason"], "spec.colour");
    ksr.terminate().await;
    assert_eq!(tenant.store.count(&format!("{V1}pods/")).await, 1);
}

#[tokio::test]
async fn a_node_that_leaves_the_selector_keeps_its_agents_keys() {
    let tenant = Tenant::start(KSR).await;
    let name = &tenant.namespace;
    let node = labelled(node(name), json!({"pool": name}));
    let agents_key = format!("/vnf-agent/{name}/config");
    tenant.kube.create(&node).await;
    tenant.store.put(&agents_key, "x").await;
    let _ksr = tenant.ksr_with(&format!("resources: {{nodes: {{label-selector: pool={name}}}}}")).spawn();
    let key = format!("{CONTIV}k8s/node/{name}");
    tenant.store.wait_for(&key).await;
    tenant.kube.label(&node, "pool", "other").await;
    tenant.store.wait_until_gone(&key).await;
    assert!(tenant.store.get(&agents_key).await.is_some());
}

#[tokio::test]
async fn instances_with_disjoint_resources_lead_side_by_side() {
    let tenant = Tenant::start(KSR).await;
    let launch = |resources| tenant.ksr().args(&["--schema=v1", "--resources", resources]).spawn();
    let pods = launch("pods");
    let services = launch("services");
    pods.wait_until_leading().await;
    services.wait_until_leading().await;
    let overlapping = launch("pods,networkpolicies");
    overlapping.wait_for_log("standing by").await;

    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    tenant.kube.create(&service(&tenant.namespace, "web")).await;
    for resource in ["pods", "services"] {
        tenant.store.wait_for(&format!("{V1}{resource}/{}/web", tenant.namespace)).await;
        tenant.store.wait_for(&format!("{V1}status/{resource}/live")).await;
    }
    assert_eq!(overlapping.status().await["leader"], pods.status().await["identity"]);
}
