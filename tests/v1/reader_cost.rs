//! Tests what readers cost etcd. Each pod is large, so that a second read of the objects would show.

use harness::objects::{pod, with};
use harness::{Ksr, Relay, Tenant, V1, eventually_eq};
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

#[tokio::test]
async fn a_hand_over_a_relist_a_repair_and_a_reconnect_make_a_reader_read_no_object() {
    let (mut tenant, mut ksr) = with_large_pods().await;
    let relay = Relay::to(tenant.etcd.port).await;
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
    let reads = async || etcd.calls("Range").await + etcd.calls("Txn").await;
    let before = reads().await;
    let started = std::time::Instant::now();
    for index in 0..100 {
        store.delete(&key(index)).await;
    }
    for watch in &mut watches {
        events_until(watch, |watch, _| names(watch).is_empty()).await;
    }
    // Each reader polls at most once in 14 s.
    assert!(reads().await - before <= 30 * (1 + started.elapsed().as_secs() / 14));
}
