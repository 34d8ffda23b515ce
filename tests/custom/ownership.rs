//! Tests which prefixes ksr may write, and the markers that record this.

use harness::{Launch, Tenant, eventually, eventually_eq};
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

    // From now on, ksr owns the prefix even without `adopt`.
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
    let store = &tenant.store;
    let complete = format!("{MARKERS}complete");
    let live = format!("{MARKERS}live");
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

/// Returns a ksr with another `--cluster`, whose one key is named after that cluster.
fn in_cluster(tenant: &Tenant, cluster: &str, prefix: &str, adopt: bool) -> Launch {
    let entry = json!({"prefix": prefix, "entries": format!("{{'{cluster}': ''}}"), "adopt": adopt});
    reflect(tenant, "configmaps", entry).args(&["--cluster", cluster])
}

#[tokio::test]
async fn a_prefix_that_overlaps_a_live_clusters_is_refused_by_name_even_with_adopt() {
    let tenant = Tenant::start(KSR).await;
    let _owner = in_cluster(&tenant, "first", "/things/ours/", false).ready().await;
    for (prefix, root, adopt) in [
        ("/things/ours/", "/ksr", false),
        ("/things/", "/ksr", true),
        ("/things/ours/inner/", "/ksr", false),
        ("/things/ours/", "/elsewhere", true),
    ] {
        let launch = || in_cluster(&tenant, "second", prefix, adopt).args(&["--root", root]);
        let names_the_owner = |text: &str| text.contains("custom/things of /ksr/v1/first/") && !text.contains("adopt");
        let mut ksr = launch().spawn();
        ksr.wait_for_state(REFLECTOR, "failed").await;
        assert!(names_the_owner(&ksr.get("/readyz").await.1));
        ksr.terminate().await;
        let check = launch().args(&["check"]).run().await;
        assert!(check.code == 1 && names_the_owner(&check.stdout), "{check:?}");
        assert_eq!(tenant.store.count(&format!("{root}/v1/second/status/")).await, 0);
    }
    tenant.kube.create(&config_map(&tenant, "one", json!({}))).await;
    wait_for_keys(&tenant.store, PREFIX, &["ours/first"]).await;
}

#[tokio::test]
async fn of_clusters_that_start_at_once_on_one_empty_prefix_only_one_writes() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&config_map(&tenant, "one", json!({}))).await;
    let clusters = ["a", "b", "c", "d"];
    let all = clusters.map(|cluster| in_cluster(&tenant, cluster, PREFIX, false).spawn());
    let mut states = Vec::new();
    eventually("each has its answer", async || {
        states.clear();
        for ksr in &all {
            states.push(ksr.reflector(REFLECTOR).await["state"].clone());
        }
        states.iter().all(|state| state == "synced" || state == "failed")
    })
    .await;
    let winners: Vec<_> = clusters.iter().zip(&states).filter(|(_, state)| *state == "synced").collect();
    assert_eq!(winners.len(), 1, "{states:?}");
    for cluster in clusters {
        let writes = tenant.store.history(&format!("{PREFIX}{cluster}")).await.len();
        assert_eq!(writes, usize::from(cluster == *winners[0].0));
    }
}

#[tokio::test]
async fn adopt_takes_a_prefix_from_an_owner_that_is_gone_which_is_then_refused() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&config_map(&tenant, "one", json!({}))).await;
    in_cluster(&tenant, "first", PREFIX, false).ready().await.terminate().await;
    let check = in_cluster(&tenant, "second", PREFIX, false).args(&["check"]).run().await;
    assert!(check.code == 1 && check.stdout.contains("/ksr/v1/first/") && check.stdout.contains("adopt"), "{check:?}");

    let _successor = in_cluster(&tenant, "second", PREFIX, true).ready().await;
    assert_eq!(tenant.store.count("/ksr/v1/first/status/").await, 0);
    let mut returned = in_cluster(&tenant, "first", PREFIX, false).spawn();
    returned.wait_for_log("/ksr/v1/second/").await;
    returned.terminate().await;
    in_cluster(&tenant, "first", PREFIX, false).args(&["purge", "--yes"]).run().await;
    assert_eq!(tenant.store.keys(PREFIX).await, ["second"]);
}

#[tokio::test]
async fn a_claim_that_is_deleted_is_made_again() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&config_map(&tenant, "one", json!({"a": "1"}))).await;
    let _ksr = reflect(&tenant, "configmaps", json!({"entries": "object.data"})).ready().await;
    tenant.store.delete_prefix(MARKERS).await;
    wait_for_keys(&tenant.store, MARKERS, &["complete", "live", "prefix", "resource"]).await;
    tenant.kube.create(&config_map(&tenant, "two", json!({"b": "2"}))).await;
    wait_for_texts(&tenant.store, json!({"a": "1", "b": "2"})).await;
}

#[tokio::test]
async fn an_owners_restart_does_not_hand_its_prefix_to_a_waiting_adopter() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&config_map(&tenant, "one", json!({}))).await;
    let mut owner = in_cluster(&tenant, "first", PREFIX, false).ready().await;
    let rival = in_cluster(&tenant, "second", PREFIX, true).spawn();
    rival.wait_for_log("that is running").await;
    owner.terminate().await;
    rival.wait_for_log("was running a while ago").await;
    assert_eq!(tenant.store.keys(PREFIX).await, ["first"]);
}

#[tokio::test]
async fn check_names_a_later_owner_that_cannot_see_the_claim() {
    let tenant = Tenant::start(KSR).await;
    let launch = || in_cluster(&tenant, "first", PREFIX, false);
    let _owner = launch().ready().await;
    let lease = tenant.store.0.lease_client().grant(600, None).await.unwrap().id();
    let candidacy = json!({"identity": "blind", "instance": "1", "prefixes": [PREFIX]}).to_string();
    let leased = harness::etcd_client::PutOptions::new().with_lease(lease);
    tenant.store.0.kv_client().put("/ksr/v1/blind/election/1", candidacy, Some(leased)).await.unwrap();
    tenant.store.put("/ksr/v1/blind/status/custom/things/prefix", PREFIX).await;
    let check = launch().args(&["check"]).run().await;
    assert!(check.code == 1 && check.stdout.contains("/ksr/v1/blind/ has claimed"), "{check:?}");
}
