//! A marker appears only after all the keys that it covers, and is deleted when it stops being true.

use harness::objects::pod;
use harness::{Relay, Tenant, V1, eventually_eq};
use serde_json::json;

use crate::support::*;

async fn markers_become(tenant: &Tenant, expected: &[&str]) {
    eventually_eq("the markers are right", async || tenant.store.keys(&format!("{V1}status/pods/")).await, expected)
        .await;
}

async fn assert_markers_came_last(tenant: &Tenant, pods: usize) {
    markers_become(tenant, &["complete", "live"]).await;
    let objects = tenant.store.revisions(&format!("{V1}pods/")).await;
    let markers = tenant.store.all(&format!("{V1}status/pods/")).await;
    assert_eq!(objects.len(), pods);
    assert!(markers.values().all(|marker| objects.values().all(|written| *written < marker.create_revision())));
}

#[tokio::test]
async fn markers_come_after_the_objects_and_only_live_dies_with_ksr() {
    let tenant = Tenant::start(KSR).await;
    for index in 0..20 {
        tenant.kube.create(&pod(&tenant.namespace, &format!("web-{index}"))).await;
    }
    // Writes are slowed down, so that the fill takes many transactions.
    let ksr = start(&tenant, "etcd: {writes-per-second: 20, lease: 2s}").await;
    assert_markers_came_last(&tenant, 20).await;

    drop(ksr);
    markers_become(&tenant, &["complete"]).await;
    let left = tenant.store.all(&format!("{V1}pods/")).await;
    assert!(left.len() == 20 && left.values().all(|kv| kv.lease() == 0));
}

#[tokio::test]
async fn complete_is_withdrawn_while_missed_changes_are_repaired() {
    let (tenant, mut ksr) = reflected("").await;
    ksr.terminate().await;
    tenant.kube.create(&pod(&tenant.namespace, "missed")).await;
    let _ksr = start(&tenant, "").await;
    assert_markers_came_last(&tenant, 1).await;
}

#[tokio::test]
async fn live_is_withdrawn_while_the_cluster_is_out_of_reach() {
    let tenant = Tenant::start(KSR).await;
    let relay = Relay::to(tenant.api.port).await;
    let kubeconfig = tenant.api.kubeconfig_for(json!({"token": tenant.kube.token}), relay.port);
    let _ksr = tenant.ksr().env("KSR_KUBECONFIG", kubeconfig).args(&["--schema", "v1"]).spawn();
    markers_become(&tenant, &["complete", "live"]).await;
    relay.cut();
    markers_become(&tenant, &["complete"]).await;
    relay.repair();
    markers_become(&tenant, &["complete", "live"]).await;
}

#[tokio::test]
async fn a_resync_that_meets_deletes_on_their_way_leaves_the_markers() {
    let tenant = Tenant::start(KSR).await;
    let pods: Vec<_> = (0..40).map(|index| pod(&tenant.namespace, &format!("web-{index}"))).collect();
    for pod in &pods {
        tenant.kube.create(pod).await;
    }
    // Writes are slowed down, so that many resyncs happen while deletes wait.
    let ksr = start(&tenant, "resync-period: 50ms\netcd: {writes-per-second: 20}").await;
    markers_become(&tenant, &["complete", "live"]).await;
    let markers = async || tenant.store.revisions(&format!("{V1}status/pods/")).await;
    let resyncs = async || ksr.metric("ksr_resyncs_total{reflector=\"v1/pods\"}").await;
    let before = (markers().await, resyncs().await);

    futures_util::future::join_all(pods.iter().map(|pod| tenant.kube.delete(pod))).await;
    eventually_eq("the keys are gone", async || tenant.store.count(&format!("{V1}pods/")).await, 0).await;
    assert!(resyncs().await > before.1);
    assert_eq!(markers().await, before.0);
}
