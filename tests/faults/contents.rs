//! Tests changes that other writers make to the store.

use std::time::Instant;

use harness::{CONTIV, Tenant, eventually, eventually_eq};

use crate::{KSR, PODS, Pods};

#[tokio::test]
async fn junk_deletes_and_strays_are_repaired_and_counted() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("overwritten").await;
    tenant.add("deleted").await;
    let ksr = tenant.ksr().ready().await;

    tenant.store.put(&tenant.key("overwritten"), "junk").await;
    tenant.store.delete(&tenant.key("deleted")).await;
    tenant.store.0.clone().put([PODS.as_bytes(), b"\xff\x1b[2J"].concat(), "stray", None).await.unwrap();

    tenant.arrives("overwritten", 0).await;
    tenant.holds_exactly(&["overwritten", "deleted"]).await;
    eventually_eq("the repairs are counted", async || ksr.metric("ksr_drift_total").await, 3.0).await;
    assert_eq!(
        ksr.metric("ksr_resyncs_total{reflector=\"contiv/pods\"}").await,
        1.0,
        "the watch found them, not a resync"
    );
    assert!(!ksr.log().contains('\x1b'));
}

#[tokio::test]
async fn values_that_cannot_be_decoded_at_start_are_replaced_or_removed() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("live").await;
    tenant.store.put(&tenant.key("live"), &b"\x00\xff{"[..]).await;
    tenant.store.put(&tenant.key("gone"), "{\"unknown\": 1").await;
    let _ksr = tenant.ksr().ready().await;
    assert_eq!(tenant.store.json(&tenant.key("live")).await["name"], "live");
    assert_eq!(tenant.store.count(PODS).await, 1);
}

#[tokio::test]
async fn an_etcd_that_comes_back_empty_is_filled_again() {
    let mut tenant = Tenant::start(KSR).await;
    tenant.add("a").await;
    tenant.add("b").await;
    let ksr = tenant.ksr().ready().await;

    tenant.etcd.wipe();
    tenant.etcd.start().await;
    tenant.store = tenant.etcd.store().await;
    tenant.holds_exactly(&["a", "b"]).await;
    ksr.wait_until_leading().await;

    // The store loses its keys again, this time with no break in the connection.
    tenant.store.delete_prefix("/").await;
    tenant.holds_exactly(&["a", "b"]).await;
    tenant.store.wait_for(&format!("{CONTIV}status/gauges")).await;
}

#[tokio::test]
async fn an_etcd_restored_from_an_older_backup_converges() {
    let mut tenant = Tenant::start(KSR).await;
    tenant.add("changed").await;
    tenant.add("deleted").await;
    let _ksr = tenant.ksr().ready().await;
    let backup = tenant.etcd.back_up();
    tenant.step("changed", 1).await;
    tenant.remove("deleted").await;
    tenant.add("added").await;
    tenant.holds_exactly(&["changed", "added"]).await;

    tenant.etcd.restore(&backup);
    tenant.etcd.start().await;
    tenant.store = tenant.etcd.store().await;
    tenant.holds_exactly(&["changed", "added"]).await;
    tenant.arrives("changed", 1).await;
}

#[tokio::test]
async fn a_compaction_past_the_watch_leads_to_a_new_read() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let ksr = tenant.ksr_with("etcd: {lease: 120s, operation-timeout: 60s}").ready().await;

    // The writes fill every buffer on the way, so that ksr's watch falls behind in etcd.
    ksr.pause();
    for round in 0..250 {
        tenant.store.put(&tenant.key("stray"), vec![b'x'; if round < 8 { 1 << 20 } else { 1 }]).await;
    }
    tenant.store.delete(&tenant.key("web")).await;
    tenant.store.put("/elsewhere", "").await;
    tenant.store.0.clone().compact(tenant.store.revision().await, None).await.unwrap();
    ksr.resume();

    tenant.holds_exactly(&["web"]).await;
    eventually("it has read again", async || ksr.metric("ksr_resyncs_total{reflector=\"contiv/pods\"}").await > 1.0)
        .await;
}

#[tokio::test]
async fn the_keys_of_others_are_never_touched() {
    let tenant = Tenant::start(KSR).await;
    let foreign =
        ["k8s/podx/a", "k8s/pod", "k8s/pod0", "k8s/pod.", "k8s/customnetwork/a", "allocatedIDs/1", "status/gauges2"];
    for key in foreign {
        tenant.store.put(&format!("{CONTIV}{key}"), "theirs").await;
    }
    tenant.store.put(&tenant.key("stale"), "{}").await;
    let ksr = tenant.ksr().args(&["--resync-period", "50ms"]).ready().await;
    eventually("it has resynced", async || ksr.metric("ksr_resyncs_total{reflector=\"contiv/pods\"}").await > 2.0)
        .await;

    assert_eq!(tenant.store.count(PODS).await, 0);
    for key in foreign {
        assert_eq!(tenant.store.get(&format!("{CONTIV}{key}")).await.map(|kv| kv.version()), Some(1), "{key}");
    }
}

#[tokio::test]
async fn a_fight_with_another_writer_slows_down_and_is_reported() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("disputed").await;
    tenant.add("peaceful").await;
    let ksr = tenant.ksr().ready().await;

    let store = tenant.store.clone();
    let key = tenant.key("disputed");
    let started = Instant::now();
    let mut changes = store.0.watch_client().watch(key.as_str(), None).await.unwrap();
    let rival = tokio::spawn(async move {
        loop {
            if store.get(&key).await.unwrap().value() != b"theirs" {
                store.put(&key, "theirs").await;
            }
            changes.message().await.unwrap();
        }
    });
    ksr.wait_for_log("another writer keeps changing keys").await;
    assert!(ksr.get("/readyz").await.1.contains("backing off"));
    tenant.step("peaceful", 1).await;
    tenant.arrives("peaceful", 1).await;
    eventually("it keeps trying", async || ksr.metric("ksr_drift_total").await >= 6.0).await;
    let repairs = ksr.metric("ksr_drift_total").await;
    assert!(repairs <= 5.0 + started.elapsed().as_secs_f64(), "{repairs} repairs");

    rival.abort();
    tenant.arrives("disputed", 0).await;
}
