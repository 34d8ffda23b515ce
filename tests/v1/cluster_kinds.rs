//! Tests the cluster-scoped kinds of the `v1` schema.

use harness::objects::{namespace, node, with};
use harness::{V1, World, eventually_eq};
use ksr::v1::{Namespace, Node, ServiceCidr};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn nodes_namespaces_and_service_ranges() {
    let world = World::start(KSR).await;
    let ksr = world.ksr().args(&["--schema", "v1"]).ready().await;
    let kube = &world.kube;
    let store = &world.store;

    let labels = json!({"metadata": {"labels": {"zone": "a"}}});
    let spec = json!({"podCIDRs": ["10.1.0.0/24", "fd00:1::/64"], "unschedulable": true, "providerID": "cloud://1"});
    let heartbeat = |time| json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": time}]);
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "192.0.2.1"}, {"type": "Hostname", "address": "node-1"}],
        "conditions": heartbeat("2030-01-01T00:00:00Z"),
    });
    let first = with(with(node("node-1"), labels.clone()), json!({"spec": spec, "status": status}));
    kube.create(&first).await;
    kube.patch(&first, json!({"spec": {"taints": [{"key": "gpu", "value": "yes", "effect": "NoExecute"}]}})).await;
    let expected = json!({
        "podCidrs": ["10.1.0.0/24", "fd00:1::/64"], "unschedulable": true, "ready": true, "providerId": "cloud://1",
        "addresses": [{"type": "TYPE_INTERNAL_IP", "address": "192.0.2.1"}, {"type": "TYPE_HOSTNAME", "address": "node-1"}],
        "taints": [{"key": "gpu", "value": "yes", "effect": "EFFECT_NO_EXECUTE"}],
    });
    becomes::<Node>(store, &first, expected).await;
    assert_eq!(stored::<Node>(store, &first).await["metadata"]["labels"], json!({"zone": "a"}));

    let before = store.revisions(&key::<Node>(&first)).await;
    kube.set_status(&first, json!({"conditions": heartbeat("2030-01-01T00:00:10Z")})).await;
    store.wait_for(&key::<Node>(&kube.create(&node("node-2")).await)).await;
    assert_eq!(store.revisions(&key::<Node>(&first)).await, before, "a heartbeat is no change");

    let shop = kube.create(&with(namespace("shop"), labels)).await;
    let stored_labels = async || stored::<Namespace>(store, &shop).await["metadata"]["labels"].clone();
    eventually_eq("it has labels", stored_labels, json!({"zone": "a", "kubernetes.io/metadata.name": "shop"})).await;

    if minor_version(kube).await >= 33 {
        let range = json!({"metadata": {"name": "kubernetes"}});
        becomes::<ServiceCidr>(store, &range, json!({"cidrs": ["10.96.0.0/16", "fd00:96::/112"], "ready": true})).await;
    } else {
        ksr.wait_for_state("v1/servicecidrs", "waiting").await;
        assert_eq!(store.count(&format!("{V1}status/servicecidrs/")).await, 0);
    }
}
