//! Tests which keys are deleted with a node, and which must stay.

use harness::etcd_client::{EventType, WatchOptions};
use harness::objects::{node, pod};
use harness::{Ksr, Store, Tenant};
use serde_json::json;

use crate::{KSR, key, key_in};

async fn reflect_nodes(tenant: &Tenant) -> Ksr {
    tenant.ksr_with("resources: {nodes: true}").ready().await
}

/// Stores what a node's agent would, and returns the keys.
async fn act_as_agent(store: &Store, node: &str, id: u32) -> [String; 2] {
    let keys = [key(&format!("allocatedIDs/{id}")), format!("/vnf-agent/{node}/config/route")];
    store.put(&keys[0], json!({"id": id, "name": node}).to_string()).await;
    store.put(&keys[1], "route").await;
    keys
}

async fn present(store: &Store, keys: &[String; 2]) -> [bool; 2] {
    [store.get(&keys[0]).await.is_some(), store.get(&keys[1]).await.is_some()]
}

#[tokio::test]
async fn a_deleted_node_takes_its_id_and_its_agents_keys_and_no_others() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    kube.create(&node("live-1")).await;
    let own = act_as_agent(store, "live-1", 1).await;
    let look_alike = act_as_agent(store, "live-10", 10).await;
    store.put(&key("allocatedIDs/junk"), "live-1").await;
    let _ksr = reflect_nodes(&tenant).await;
    store.wait_for(&key("k8s/node/live-1")).await;
    assert_eq!(present(store, &own).await, [true, true]);

    kube.delete(&node("live-1")).await;
    store.wait_until_gone(&key("k8s/node/live-1")).await;
    assert_eq!(present(store, &own).await, [false, false]);
    assert_eq!(present(store, &look_alike).await, [true, true]);
    assert!(store.get(&key("allocatedIDs/junk")).await.is_some());
}

#[tokio::test]
async fn a_node_that_went_while_ksr_was_down_is_cleaned_up_and_its_own_key_goes_last() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let node_key = key("k8s/node/unseen");
    kube.create(&node("unseen")).await;
    let own = act_as_agent(store, "unseen", 1).await;
    assert!(reflect_nodes(&tenant).await.terminate().await.success());
    assert!(store.get(&node_key).await.is_some());
    kube.delete(&node("unseen")).await;

    let from_now = WatchOptions::new().with_prefix().with_start_revision(store.revision().await);
    let mut changes = store.0.watch_client().watch("/vnf-agent/", Some(from_now)).await.unwrap();
    let _ksr = reflect_nodes(&tenant).await;
    store.wait_until_gone(&node_key).await;
    assert_eq!(present(store, &own).await, [false, false]);

    let mut deleted = Vec::new();
    while !deleted.contains(&node_key) {
        let reply = changes.message().await.unwrap().unwrap();
        let deletes = reply.events().iter().filter(|event| event.event_type() == EventType::Delete);
        deleted.extend(deletes.map(|event| event.kv().unwrap().key_str().unwrap().to_owned()));
    }
    deleted.retain(|name| own.contains(name) || *name == node_key);
    assert_eq!((deleted.len(), deleted.last()), (3, Some(&node_key)), "{deleted:?}");
}

#[tokio::test]
async fn a_node_named_contiv_ksr_does_not_take_the_root_with_it() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    kube.create(&node("contiv-ksr")).await;
    kube.create(&pod(&tenant.namespace, "bystander")).await;
    let own = act_as_agent(store, "contiv-ksr", 1).await;
    let _ksr = reflect_nodes(&tenant).await;
    let pod_key = key_in(&tenant, "pod", "bystander");
    let written = store.get(&pod_key).await.unwrap().mod_revision();

    kube.delete(&node("contiv-ksr")).await;
    store.wait_until_gone(&key("k8s/node/contiv-ksr")).await;
    assert_eq!(present(store, &own).await, [false, true]);
    assert_eq!(store.get(&pod_key).await.unwrap().mod_revision(), written);
}

#[tokio::test]
async fn a_stray_node_key_is_swept_and_costs_nobody_data() {
    let tenant = Tenant::start(KSR).await;
    let store = &tenant.store;
    let data = ["/vnf-agent/controller/config/a", "/vnf-agent/other/config/a", "/vnf-agent/nested/config/a"];
    for name in data {
        store.put(name, "data").await;
    }
    let strays = [
        ("controller", "junk"),
        ("other", r#"{"name": "someone-else"}"#),
        ("nested/config", r#"{"name": "nested/config"}"#),
        ("", r#"{"name": ""}"#),
    ];
    for (name, value) in strays {
        store.put(&key(&format!("k8s/node/{name}")), value).await;
    }
    let _ksr = reflect_nodes(&tenant).await;
    for (name, _) in strays {
        store.wait_until_gone(&key(&format!("k8s/node/{name}"))).await;
    }
    for name in data {
        assert!(store.get(name).await.is_some(), "{name} is gone");
    }
}
