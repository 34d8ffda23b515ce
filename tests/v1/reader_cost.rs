//! Tests what readers cost etcd. Each pod is large, so that a second read of the objects would show.

use std::time::Duration;

use harness::objects::{pod, with};
use harness::{GrpcProxy, Ksr, Relay, Tenant, V1, eventually, eventually_eq};
use ksr::client::{Client, Stale, View};
use ksr::v1::Pod;
use serde_json::json;

use crate::support::*;

const PODS: usize = 8;
const POD_BYTES: usize = 100_000;
const SETTINGS: &str = "annotations: [ballast]";

async fn with_large_pods() -> (Tenant, Ksr) {
    let (tenant, ksr) = reflected(SETTINGS).await;
    for index in 0..PODS {
        let ballast = json!({"metadata": {"annotations": {"ballast": "x".repeat(POD_BYTES)}}});
        tenant.kube.create(&with(pod(&tenant.namespace, &format!("large-{index}")), ballast)).await;
    }
    (tenant, ksr)
}

async fn until_count(view: &mut View, count: usize) {
    until_current(view, |state| state.objects::<Pod>().len() == count).await;
}

async fn reads_no_object_again(mut tenant: Tenant, mut ksr: Ksr, port: u16) {
    let relay = Relay::to(port).await;
    let mut view = Client::new([relay.endpoint()]).unwrap().view().all::<Pod>().start().unwrap();
    until_count(&mut view, PODS).await;
    let before = relay.reply_bytes();
    assert!(before > PODS * POD_BYTES);

    // This hand-over has a missed change to repair.
    ksr.terminate().await;
    let missed = tenant.kube.create(&pod(&tenant.namespace, "missed")).await;
    let ksr = start(&tenant, SETTINGS).await;
    until_count(&mut view, PODS + 1).await;

    // Next, ksr lists again and repairs a key.
    ksr.request(harness::reqwest::Method::POST, "/debug/resync").await;
    tenant.store.put(&key::<Pod>(&missed), "junk").await;
    eventually_eq("it is repaired", async || ksr.metric("ksr_drift").await > 0.0, true).await;
    tenant.kube.delete(&missed).await;
    until_count(&mut view, PODS).await;

    // Next, the readers reconnect, and then etcd restarts.
    relay.cut();
    until_stale(&mut view, |reason| matches!(reason, Stale::Disconnected(_))).await;
    tenant.kube.create(&pod(&tenant.namespace, "during")).await;
    relay.repair();
    until_count(&mut view, PODS + 1).await;
    tenant.etcd.stop();
    tenant.etcd.start().await;
    tenant.kube.create(&pod(&tenant.namespace, "after")).await;
    until_count(&mut view, PODS + 2).await;
    assert!(relay.reply_bytes() - before < POD_BYTES);
}

#[tokio::test]
async fn a_hand_over_a_relist_a_repair_and_a_reconnect_make_a_reader_read_no_object() {
    let (tenant, ksr) = with_large_pods().await;
    let port = tenant.etcd.port;
    reads_no_object_again(tenant, ksr, port).await;
}

#[tokio::test]
async fn the_same_holds_behind_the_grpc_proxy() {
    let (tenant, ksr) = with_large_pods().await;
    let proxy = GrpcProxy::to(&tenant.etcd).await;
    reads_no_object_again(tenant, ksr, proxy.port).await;
}

#[tokio::test]
async fn deletes_cost_no_read() {
    let etcd = harness::Etcd::started(&[]).await;
    let store = etcd.store().await;
    let key = |index| format!("{V1}pods/shop/web-{index}");
    for index in 0..100 {
        store.put(&key(index), json!({"metadata": {"name": format!("web-{index}")}}).to_string()).await;
    }
    store.put(&format!("{V1}status/pods/complete"), "").await;
    let mut watches: Vec<_> = (0..30).map(|_| Client::new([etcd.endpoint()]).unwrap().watch::<Pod>()).collect();
    for watch in &mut watches {
        events_until(watch, |watch, _| watch.objects().is_some()).await;
    }
    let before = (etcd.calls("Range").await, etcd.calls("Txn").await);
    for index in 0..100 {
        store.delete(&key(index)).await;
    }
    for watch in &mut watches {
        events_until(watch, |watch, _| names(watch).is_empty()).await;
    }
    assert_eq!((etcd.calls("Range").await, etcd.calls("Txn").await), before);
}

#[tokio::test]
async fn a_reader_asks_a_slow_etcd_only_for_single_keys() {
    const SLOW: Duration = Duration::from_millis(500);
    let etcd = harness::Etcd::started(&[]).await;
    let store = etcd.store().await;
    let relay = Relay::to(etcd.port).await;
    let until_more_reads = async |count| {
        let enough = etcd.calls("Range").await + count;
        eventually("it has asked again", async || etcd.calls("Range").await >= enough).await;
    };
    // The second scope includes the first.
    let mut view =
        Client::new([relay.endpoint()]).unwrap().view().in_namespace::<Pod>("shop").all::<Pod>().start().unwrap();
    until_stale(&mut view, |reason| *reason == Stale::Incomplete).await;

    // While etcd is slow, the reader waits before it reads its keys.
    relay.delay_replies(SLOW);
    store.put(&format!("{V1}status/pods/complete"), "").await;
    until_more_reads(2).await;
    assert_eq!(view.full_reads(), 0);
    relay.repair();
    until_stale(&mut view, |reason| *reason == Stale::NoReflector).await;

    // The reader also waits before it checks the store's history, which takes a transaction.
    relay.delay_replies(SLOW);
    relay.reset();
    until_stale(&mut view, |reason| matches!(reason, Stale::Disconnected(_))).await;
    let transactions = etcd.calls("Txn").await;
    until_more_reads(3).await;
    assert_eq!(etcd.calls("Txn").await, transactions);
    relay.repair();
    until_stale(&mut view, |reason| *reason == Stale::NoReflector).await;
    assert_eq!(view.full_reads(), 1);
}
