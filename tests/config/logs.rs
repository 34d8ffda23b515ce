//! Tests logging, retrying and stopping.

use harness::{Etcd, eventually};
use serde_json::Value;

use crate::support::{first_status, ksr, kubeconfig, unused_address};

#[tokio::test]
async fn unreachable_servers_are_named_with_the_reason_and_retried() {
    let mut etcd = Etcd::new(&[]);
    let cluster = unused_address();
    let launch = ksr().file("cluster", kubeconfig(&[("a", &cluster)], "token: t"));
    let ksr = launch.args(&["--etcd-endpoints", &etcd.endpoint()]).spawn();
    for address in [&etcd.endpoint(), &cluster] {
        let says_why = |line: &str| line.contains(address) && line.contains("refused");
        eventually(&format!("{address} is logged"), async || ksr.log().lines().any(says_why)).await;
    }
    etcd.start().await;
    ksr.wait_for_log("leading").await;
    let listener = tokio::net::TcpListener::bind(&cluster).await.unwrap();
    let retry = tokio::time::timeout(std::time::Duration::from_secs(90), listener.accept()).await;
    assert!(retry.is_ok(), "the API server was not tried again");
}

#[tokio::test]
async fn every_json_log_line_is_an_object_with_its_fields() {
    let mut ksr = ksr().file("etcd.conf", "unknown: 1").args(&["--log-format", "json"]).spawn();
    ksr.wait_for_log("cannot reach etcd").await;
    assert!(ksr.terminate().await.success());
    let lines: Vec<Value> = ksr.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    for line in &lines {
        assert!(["timestamp", "level", "message"].iter().all(|field| line[field].is_string()), "{line}");
    }
    assert!(lines.iter().any(|line| line["message"] == "starting" && line["version"] == env!("CARGO_PKG_VERSION")));
    assert!(lines.iter().any(|line| line["level"] == "WARN" && line["warning"].is_string()));
}

#[tokio::test]
async fn the_level_hides_what_is_less_severe() {
    let ksr = ksr().config("log: {level: warn}").spawn();
    ksr.wait_for_log("WARN").await;
    assert!(!ksr.log().contains("INFO"), "{}", ksr.log());
}

#[tokio::test]
async fn ctrl_c_stops_it_cleanly_and_gives_up_the_lead() {
    let etcd = Etcd::started(&[]).await;
    // The lease is so long that only resigning can remove the key.
    let launch = ksr().config("etcd: {lease: 10m}");
    let store = etcd.store().await;
    let mut leader = launch.args(&["--etcd-endpoints", &etcd.endpoint()]).spawn();
    leader.wait_for_log("leading").await;
    assert_eq!(store.count("/contiv-ksr/election/").await, 1);
    assert!(leader.interrupt().await.success());
    assert_eq!(store.count("/contiv-ksr/election/").await, 0);

    let mut unconnected = ksr().spawn();
    first_status(&unconnected).await;
    assert!(unconnected.interrupt().await.success());
}
