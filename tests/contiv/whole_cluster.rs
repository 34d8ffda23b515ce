//! Tests the recorded cases, in a cluster that no other test writes to.

use std::collections::BTreeMap;

use harness::objects::{pod, with};
use harness::{Store, World, eventually_eq};
use serde_json::{Value, json};

use crate::{KSR, SFC, key};

const OWNED: [&str; 7] =
    ["k8s/namespace/", "k8s/node/", "k8s/pod/", "k8s/service/", "k8s/endpoints/", "k8s/policy/", SFC];

fn cases() -> Vec<Value> {
    let list: Value = serde_json::from_str(include_str!("../data/contiv/cases.json")).unwrap();
    list["items"].as_array().unwrap().clone()
}

fn expected() -> BTreeMap<String, Value> {
    serde_json::from_str(include_str!("../data/contiv/expected.json")).unwrap()
}

async fn values(store: &Store) -> BTreeMap<String, Value> {
    let stored = store.all("/vnf-agent/").await.into_iter().filter(|(name, _)| *name != key("status/gauges"));
    stored.map(|(name, kv)| (name, serde_json::from_slice(kv.value()).unwrap())).collect()
}

async fn revisions(store: &Store) -> BTreeMap<String, i64> {
    let mut revisions = store.revisions("/vnf-agent/").await;
    revisions.remove(&key("status/gauges"));
    revisions
}

#[tokio::test]
async fn the_cases_give_what_contiv_ksr_stored_both_watched_and_listed() {
    let world = World::start(KSR).await;
    let ksr = world.ksr().ready().await;
    ksr.wait_until_leading().await;
    // The API server makes a few objects of its own.
    let mut wanted = values(&world.store).await;
    wanted.extend(expected());

    for object in cases() {
        world.kube.create(&object).await;
    }
    eventually_eq("the watched cases are stored", async || values(&world.store).await, wanted.clone()).await;

    drop(ksr);
    world.store.delete_prefix("/").await;
    world.ksr().ready().await.wait_until_leading().await;
    assert_eq!(values(&world.store).await, wanted);
}

#[tokio::test]
async fn a_restart_sweeps_stale_keys_keeps_foreign_ones_and_rewrites_nothing() {
    let world = World::start(KSR).await;
    let short_lived = with(pod("shop", "short-lived"), json!({"metadata": {"labels": {"sfc": "true"}}}));
    for object in cases().iter().chain([&short_lived]) {
        world.kube.create(object).await;
    }
    let mut first = world.ksr().ready().await;
    assert!(first.terminate().await.success());

    for (name, value) in expected() {
        world.store.put(&name, serde_json::to_string_pretty(&as_contiv_ksr_may_write(&name, value)).unwrap()).await;
    }
    for foreign in ["allocatedIDs/7", "k8s/ipalloc/web-0", "k8s/podium/x", "k8s/pod", "sfc-controller/v2/config/x"] {
        world.store.put(&key(foreign), "foreign").await;
    }
    world.store.put("/vnf-agent/worker-1/config/route", "foreign").await;
    let mut kept = revisions(&world.store).await;

    world.kube.delete(&short_lived).await;
    for gone in ["k8s/pod/short-lived/namespace/shop", &format!("{SFC}short-lived-namespace-shop")] {
        assert!(kept.remove(&key(gone)).is_some(), "{gone} was never stored");
    }
    for folder in OWNED {
        world.store.put(&key(&format!("{folder}stale")), "{}").await;
    }

    let second = world.ksr().ready().await;
    second.wait_until_leading().await;
    assert_eq!(revisions(&world.store).await, kept);
}

/// Returns the value with its labels in another order, and its empty maps written out.
fn as_contiv_ksr_may_write(name: &str, mut value: Value) -> Value {
    if let Some(labels) = value.get_mut("label").and_then(Value::as_array_mut) {
        labels.reverse();
    }
    let maps: &[&str] = match name.split('/').nth(4) {
        Some("pod") => &["annotations", "labels"],
        Some("service") => &["annotations", "selector"],
        _ => &[],
    };
    for map in maps {
        value.as_object_mut().unwrap().entry(*map).or_insert(json!({}));
    }
    value
}
