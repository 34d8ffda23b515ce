//! Tests the limits that an operator can set. The tests check only a minimum time, so a slow machine cannot fail them.

use std::time::{Duration, Instant};

use harness::Tenant;

use crate::{KSR, PODS, Pods};

#[tokio::test]
async fn writes_keep_to_their_rate() {
    let tenant = Tenant::start(KSR).await;
    for index in 0..22 {
        tenant.add(&format!("pod-{index}")).await;
    }
    let started = Instant::now();
    let _ksr = tenant.ksr().args(&["--etcd-writes-per-second", "10"]).ready().await;
    assert_eq!(tenant.store.count(PODS).await, 22);
    assert!(started.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn requests_keep_to_their_rate_after_the_burst() {
    let tenant = Tenant::start(KSR).await;
    let started = Instant::now();
    // ksr makes a list and a watch for each of four resources.
    let _ksr = tenant.ksr().args(&["--kube-qps", "3", "--kube-burst", "2"]).ready().await;
    assert!(started.elapsed() >= Duration::from_secs(2));
}
