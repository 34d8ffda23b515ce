//! Tests pods in the `v1` schema.

use harness::objects::{object_path, pod, with};
use harness::reqwest::Method;
use harness::{V1, eventually_eq};
use ksr::v1::Pod;
use serde_json::{Value, json};

use crate::support::*;

fn running(namespace: &str) -> Value {
    let container = |name, ports| json!({"name": name, "image": "app", "ports": ports});
    let spec = json!({
        "nodeName": "node-1", "serviceAccountName": "web", "hostname": "web-0", "subdomain": "web",
        "containers": [container("app", json!([
            {"name": "http", "containerPort": 80, "hostPort": 8080, "hostIP": "192.0.2.1"},
            {"containerPort": 3868, "protocol": "SCTP"},
        ]))],
        "initContainers": [
            container("migrate", json!([{"containerPort": 1}])),
            with(container("proxy", json!([{"containerPort": 53, "protocol": "UDP"}])), json!({"restartPolicy": "Always"})),
        ],
    });
    let status = json!({
        "phase": "Running", "conditions": [{"type": "Ready", "status": "True"}],
        "podIP": "10.1.0.5", "podIPs": [{"ip": "10.1.0.5"}, {"ip": "fd00:1::5"}],
        "hostIP": "192.0.2.1", "hostIPs": [{"ip": "192.0.2.1"}, {"ip": "2001:db8::1"}],
    });
    with(pod(namespace, "web"), json!({"spec": spec, "status": status}))
}

#[tokio::test]
async fn a_pod_has_its_addresses_and_ports_until_it_finishes() {
    let (tenant, _ksr) = reflected("").await;
    let web = running(&tenant.namespace);
    tenant.kube.create(&web).await;
    let lasting = json!({
        "node": "node-1", "hostIps": ["192.0.2.1", "2001:db8::1"], "serviceAccount": "web",
        "hostname": "web-0", "subdomain": "web",
    });
    let live = json!({
        "ips": ["10.1.0.5", "fd00:1::5"], "phase": "PHASE_RUNNING", "ready": true,
        "ports": [
            {"name": "http", "protocol": "PROTOCOL_TCP", "port": 80, "hostPort": 8080, "hostIp": "192.0.2.1", "container": "app"},
            {"protocol": "PROTOCOL_SCTP", "port": 3868, "container": "app"},
            {"protocol": "PROTOCOL_UDP", "port": 53, "container": "proxy"},
        ],
    });
    becomes::<Pod>(&tenant.store, &web, with(lasting.clone(), live)).await;

    let finished = tenant.kube.set_status(&web, json!({"phase": "Succeeded"})).await;
    assert_eq!(finished["status"]["podIP"], "10.1.0.5", "Kubernetes goes on showing the address");
    becomes::<Pod>(&tenant.store, &web, with(lasting, json!({"phase": "PHASE_SUCCEEDED"}))).await;
}

#[tokio::test]
async fn metadata_has_the_allowed_annotations_and_says_when_a_pod_is_terminating() {
    let (tenant, _ksr) = reflected("annotations: [mesh.example.com/]").await;
    let annotations = json!({"mesh.example.com/mode": "strict", "note": "private"});
    let more = json!({
        "metadata": {"labels": {"app": "proxy"}, "annotations": annotations},
        "spec": {"hostNetwork": true, "nodeName": "node-1"},
    });
    let proxy = with(pod(&tenant.namespace, "proxy"), more);
    let uid = tenant.kube.create(&proxy).await["metadata"]["uid"].clone();
    let metadata = json!({
        "name": "proxy", "namespace": tenant.namespace, "uid": uid,
        "labels": {"app": "proxy"}, "annotations": {"mesh.example.com/mode": "strict"},
    });
    let expected = json!({"metadata": metadata, "node": "node-1", "hostNetwork": true, "phase": "PHASE_PENDING"});
    let value = async || stored::<Pod>(&tenant.store, &proxy).await;
    eventually_eq("the pod is stored", value, expected.clone()).await;

    tenant.kube.send(Method::DELETE, &object_path(&proxy), None).await.unwrap();
    eventually_eq("it is terminating", value, with(expected, json!({"metadata": {"terminating": true}}))).await;
}

#[tokio::test]
async fn changes_without_meaning_cause_no_write() {
    let (tenant, _ksr) = reflected("").await;
    let web = running(&tenant.namespace);
    let later = pod(&tenant.namespace, "later");
    tenant.kube.create(&web).await;
    eventually_eq("it runs", async || stored::<Pod>(&tenant.store, &web).await["ready"].clone(), true).await;
    let before = tenant.store.revisions(&key::<Pod>(&web)).await;

    let probed = json!([{"type": "Ready", "status": "True", "lastProbeTime": "2030-01-01T00:00:00Z"}]);
    tenant.kube.set_status(&web, json!({"conditions": probed, "message": "still here"})).await;
    tenant.kube.patch(&web, json!({"metadata": {"annotations": {"note": "changed"}}})).await;
    tenant.kube.create(&later).await;
    tenant.store.wait_for(&key::<Pod>(&later)).await;
    assert_eq!(tenant.store.revisions(&key::<Pod>(&web)).await, before);
}

#[tokio::test]
async fn an_enum_value_from_a_later_kubernetes_is_not_taken_for_a_known_one() {
    let (tenant, _ksr) = reflected("").await;
    let containers = json!([{"name": "app", "image": "app", "ports": [{"containerPort": 443, "protocol": "QUIC"}]}]);
    let more = json!({"spec": {"containers": containers}, "status": {"phase": "Hibernating"}});
    let future = with(pod(&tenant.namespace, "future"), more);
    tenant.api.store_unvalidated("pods", &future).await;
    // The JSON form leaves out 0, which is UNRECOGNIZED.
    becomes::<Pod>(&tenant.store, &future, json!({"ports": [{"port": 443, "container": "app"}]})).await;
}

#[tokio::test]
async fn the_copy_under_a_node_comes_with_scheduling_and_goes_with_the_pod() {
    let (tenant, _ksr) = reflected("resources: {pods-by-node: true}").await;
    let web = pod(&tenant.namespace, "web");
    let by_node = format!("{V1}pods-by-node/");
    tenant.kube.create(&web).await;
    tenant.store.wait_for(&key::<Pod>(&web)).await;
    assert_eq!(tenant.store.count(&by_node).await, 0);

    let binding = json!({"metadata": {"name": "web"}, "target": {"kind": "Node", "name": "node-1"}});
    tenant.kube.send(Method::POST, &(object_path(&web) + "/binding"), Some(&binding)).await.unwrap();
    let copy = format!("{by_node}node-1/{}/web", tenant.namespace);
    tenant.store.wait_for(&copy).await;
    let value = async |key: &str| tenant.store.get(key).await.unwrap().value().to_vec();
    eventually_eq("both are the same", async || value(&key::<Pod>(&web)).await, value(&copy).await).await;

    tenant.kube.delete(&web).await;
    tenant.store.wait_until_gone(&copy).await;
}
