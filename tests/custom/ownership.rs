//! Which prefixes ksr may write, and the markers that say so.

use harness::{Tenant, eventually_eq};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn leaves_a_prefix_with_foreign_keys_alone_until_told_to_adopt_it() {
    let tenant = Tenant::start(KSR).await;
    let store = &tenant.store;
    tenant.kube.create(&config_map(&tenant, "ours", json!({"ours": "1"}))).await;
    store.put("/things/theirs", "x").await;
    store.put("/things-next-door/theirs", "x").await;
    let launch = |adopt| reflect(&tenant, "configmaps", json!({"entries": "object.data", "adopt": adopt}));

    let mut ksr = launch(false).spawn();
    ksr.wait_for_state(REFLECTOR, "failed").await;
    eventually_eq("it has listed", async || ksr.reflector(REFLECTOR).await["objects"].clone(), 1).await;
    let (code, why) = ksr.get("/readyz").await;
    assert!(code == 503 && why.contains("adopt: true"), "{code} {why}");
    ksr.terminate().await;
    assert_eq!(texts(store, PREFIX).await, json!({"theirs": "x"}));
    assert!(store.get(&format!("{MARKERS}complete")).await.is_none());

    let mut ksr = launch(true).spawn();
    wait_for_texts(store, json!({"ours": "1"})).await;
    ksr.terminate().await;

    // From now on the prefix is ksr's, without the setting.
    store.put("/things/stray", "x").await;
    let _ksr = launch(false).spawn();
    wait_for_texts(store, json!({"ours": "1"})).await;
    assert_eq!(store.count("/things-next-door/").await, 1);
}

#[tokio::test]
async fn owning_one_prefix_gives_no_right_to_the_next() {
    let tenant = Tenant::start(KSR).await;
    let mut ksr = reflect(&tenant, "configmaps", json!({})).spawn();
    ksr.wait_for_state(REFLECTOR, "synced").await;
    ksr.terminate().await;

    tenant.store.put("/other/theirs", "x").await;
    let mut ksr = reflect(&tenant, "configmaps", json!({"prefix": "/other/"})).spawn();
    ksr.wait_for_state(REFLECTOR, "failed").await;
    ksr.terminate().await;
    assert_eq!(tenant.store.keys("/other/").await, ["theirs"]);
}

#[tokio::test]
async fn has_markers_metrics_and_repair_like_a_built_in_reflector() {
    let tenant = Tenant::start(KSR).await;
    let (store, complete, live) = (&tenant.store, format!("{MARKERS}complete"), format!("{MARKERS}live"));
    tenant.kube.create(&config_map(&tenant, "good", json!({"a": "1", "b": "2"}))).await;
    tenant.kube.create(&config_map(&tenant, "bad", json!(null))).await;
    let mut ksr = reflect(&tenant, "configmaps", json!({"entries": "object.data"})).args(&["--encoding=json"]).spawn();
    ksr.wait_for_state(REFLECTOR, "synced").await;

    assert_eq!(store.json(&complete).await, json!({"prefix": PREFIX, "skippedObjects": 1}));
    let vouched_at = store.get(&complete).await.unwrap().create_revision();
    assert!(store.revisions(PREFIX).await.values().all(|written| *written < vouched_at));
    assert_ne!(store.get(&live).await.unwrap().lease(), 0);
    assert_eq!(ksr.metric(r#"ksr_reflector_state{reflector="custom/things",state="synced"}"#).await, 1.0);
    assert_eq!(ksr.metric(r#"ksr_writes_total{operation="add",reflector="custom/things"}"#).await, 2.0);

    store.put("/things/a", "tampered").await;
    wait_for_texts(store, json!({"a": "1", "b": "2"})).await;
    eventually_eq("the repair is counted", async || ksr.metric("ksr_drift_total").await, 1.0).await;

    ksr.terminate().await;
    assert_eq!(store.keys(MARKERS).await, ["complete", "prefix", "resource"]);
}
