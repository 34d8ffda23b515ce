//! Tests the whole lifecycle of each reflector's objects, with no more rights than the shipped role grants.

use harness::objects::{endpoints, namespace, node, pod, policy, service, with};
use harness::reqwest::Method;
use harness::{Launch, Tenant, repository};
use serde_json::json;

use crate::{KSR, SFC, key, key_in};

#[tokio::test]
async fn all_seven_reflectors_create_update_and_delete_under_the_shipped_role() {
    let tenant = Tenant::start(KSR).await;
    let api = &tenant.api;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let ns = tenant.namespace.as_str();
    let manifests = std::fs::read_to_string(repository().join("deploy/ksr.yaml")).unwrap();
    api.kubectl(&["apply", "-f", "-"], &manifests).unwrap();
    let mut account = api.new_client();
    account.token = api.token("ksr-system", "ksr").await;
    let refusal = account.send(Method::GET, "/api/v1/namespaces/default", None).await.unwrap_err();
    assert!(refusal.starts_with("403"), "the account has more than list and watch: {refusal}");

    let kubeconfig = api.kubeconfig_for(json!({"token": account.token}), api.port);
    let launch = Launch::new(KSR).env("KUBECONFIG", kubeconfig).env("ETCD_ENDPOINTS", tenant.etcd.endpoint());
    let _ksr = launch.ready().await;

    let label = json!({"metadata": {"labels": {"a": "changed"}}});
    let cases = [
        (namespace("lifecycle"), key("k8s/namespace/lifecycle"), label.clone(), "/label/0/value", "changed"),
        (
            node("lifecycle"),
            key("k8s/node/lifecycle"),
            json!({"spec": {"podCIDR": "10.1.9.0/24"}}),
            "/pod_CIDR",
            "10.1.9.0/24",
        ),
        (pod(ns, "one"), key_in(&tenant, "pod", "one"), label, "/labels/a", "changed"),
        (
            service(ns, "one"),
            key_in(&tenant, "service", "one"),
            json!({"spec": {"selector": {"app": "web"}}}),
            "/selector/app",
            "web",
        ),
        (
            endpoints(ns, "alone"),
            key_in(&tenant, "endpoints", "alone"),
            json!({"subsets": [{"addresses": [{"ip": "10.1.9.5"}], "ports": [{"port": 80}]}]}),
            "/endpoint_subsets/0/addresses/0/ip",
            "10.1.9.5",
        ),
        (
            policy(ns, "one"),
            key_in(&tenant, "policy", "one"),
            json!({"spec": {"policyTypes": ["Egress"]}}),
            "/policy_type",
            "EGRESS",
        ),
    ];
    for (object, key, patch, pointer, changed) in cases {
        kube.create(&object).await;
        store.wait_for_field(&key, "/name", object["metadata"]["name"].clone()).await;
        kube.patch(&object, patch).await;
        store.wait_for_field(&key, pointer, changed).await;
        kube.delete(&object).await;
        store.wait_until_gone(&key).await;
    }

    let chained = with(pod(ns, "vnf"), json!({"metadata": {"labels": {"sfc": "true"}}}));
    let sfc_key = key(&format!("{SFC}vnf-namespace-{ns}"));
    kube.create(&chained).await;
    store.wait_for_field(&sfc_key, "", json!({"pod": "vnf"})).await;
    let binding = json!({"metadata": {"name": "vnf"}, "target": {"name": "worker-9"}});
    kube.send(Method::POST, &format!("/api/v1/namespaces/{ns}/pods/vnf/binding"), Some(&binding)).await.unwrap();
    store.wait_for_field(&sfc_key, "/node", "worker-9").await;
    kube.label(&chained, "sfc", "false").await;
    store.wait_until_gone(&sfc_key).await;
    kube.label(&chained, "sfc", "true").await;
    store.wait_for(&sfc_key).await;
    kube.delete(&chained).await;
    store.wait_until_gone(&sfc_key).await;
}
