//! Tests the heartbeats, and what a reader makes of them.

use std::time::{Duration, SystemTime};

use harness::etcd_client::PutOptions;
use harness::{V1, World, eventually};
use ksr::client::{Client, Stale};
use ksr::v1::Pod;
use tokio::time::timeout;

use crate::support::*;

#[tokio::test]
async fn on_an_idle_cluster_the_time_advances_and_released_readers_are_not_woken() {
    let (tenant, _ksr) = reflected("").await;
    let client = Client::new([tenant.etcd.endpoint()]).unwrap();
    let mut view = client.view().all::<Pod>().start().unwrap();
    let mut watch = client.watch::<Pod>();
    until_current(&mut view, |_| true).await;
    let markers = tenant.store.revisions(&format!("{V1}status/pods/")).await;
    let started = SystemTime::now();
    eventually("both are current until a later time", async || {
        let _ = timeout(Duration::from_millis(10), async { tokio::join!(view.next(), watch.next()) }).await;
        view.state().unwrap().current_until() > Some(started) && watch.current_until() > Some(started)
    })
    .await;
    assert!(watch.current_until() < Some(SystemTime::now()));
    assert_eq!(tenant.store.revisions(&format!("{V1}status/pods/")).await, markers);

    // One transaction has the heartbeats of all kinds.
    eventually("the heartbeats share a revision", async || {
        let revisions = Vec::from_iter(tenant.store.revisions(&format!("{V1}status/heartbeat/")).await.into_values());
        revisions.len() > 1 && revisions.iter().all(|revision| *revision == revisions[0])
    })
    .await;
}

#[tokio::test]
async fn a_frozen_ksr_is_noticed_before_its_lease_ends() {
    let (tenant, ksr) = reflected("etcd: {lease: 600s}").await;
    let mut view = Client::new([tenant.etcd.endpoint()]).unwrap().view().all::<Pod>().start().unwrap();
    until_current(&mut view, |state| state.current_until().is_some()).await;
    ksr.pause();
    let paused = SystemTime::now();
    until_stale(&mut view, |reason| *reason == Stale::NoReflector).await;
    assert!(tenant.store.get(&format!("{V1}status/pods/live")).await.is_some());
    assert!(view.state().unwrap().current_until() < Some(paused));
    ksr.resume();
    until_current(&mut view, |state| state.current_until() > Some(paused)).await;
}

#[tokio::test]
async fn check_warns_until_etcd_has_compacted_its_history() {
    let (tenant, _ksr) = reflected("").await;
    let finding = async |yaml| {
        let ran = tenant.ksr_with(yaml).args(&["check", "--schema", "v1", "-o", "json"]).run().await;
        assert_eq!(ran.code, 0, "{}", ran.stdout);
        let checks = ran.json()["checks"].as_array().unwrap().clone();
        checks.iter().find(|check| check["check"] == "compaction").map(|check| check["result"].clone())
    };
    assert_eq!(finding("").await.unwrap(), "warning");
    assert_eq!(finding("etcd: {auto-compact: 5m}").await, None);
    tenant.store.0.kv_client().compact(tenant.store.revision().await, None).await.unwrap();
    assert_eq!(finding("").await.unwrap(), "ok");
}

#[tokio::test]
async fn junk_in_a_marker_or_a_missing_heartbeat_does_not_pass_for_current() {
    let world = World::start(KSR).await;
    let ksr = world.ksr().config("etcd: {lease: 600s}").args(&FIREWALL).ready().await;
    let heartbeat = format!("{V1}status/heartbeat/firewall");
    world.store.wait_for(&heartbeat).await;
    let agents = fleets(&[world.etcd.endpoint()], "", &["n1".to_owned()]);
    until_all_have(&agents, &[]).await;
    ksr.pause();

    let behind = format!("{V1}status/behind/firewall");
    let leased = PutOptions::new().with_lease(world.store.get(&heartbeat).await.unwrap().lease());
    world.store.0.kv_client().put(&*behind, "junk", Some(leased)).await.unwrap();
    until_all(&agents, "are behind", |agent| agent.says("behind")).await;
    world.store.delete(&heartbeat).await;
    world.store.delete(&behind).await;
    until_all(&agents, "miss the heartbeat", |agent| agent.says("no reflector")).await;
}
