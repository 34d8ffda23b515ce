//! Tests how both clients connect with the agents' Secret, and how the Rust client lists clusters.

use harness::{Balancer, Certificates, Etcd, Tenant, eventually, free_port};
use ksr::client::Client;

use crate::support::*;

#[tokio::test]
async fn the_secret_gives_the_address_and_a_new_authority_is_picked_up() {
    let tenant = Tenant::with_etcd(KSR, Etcd::with_socket(&[])).await;
    let secret = Certificates::issue();
    let port = free_port();
    std::fs::write(secret.folder().join("endpoint"), format!("\u{feff}https://127.0.0.1:{port}\r\n")).unwrap();
    let start_ksr = || {
        let launch = tenant.ksr_with(&(secret.gateway_settings(port) + "schemas: [v1]"));
        launch.env("KSR_ETCD_ENDPOINTS", tenant.etcd.socket()).spawn()
    };
    let balancers = Balancer::both(KSR, &[("SECRET_FOLDER", secret.folder().to_str().unwrap())]);
    let processes = balancers.each_ref().map(Balancer::start);
    for round in 0..2 {
        let mut ksr = start_ksr();
        for balancer in &balancers {
            balancer.wait_for_staleness("default", None).await;
            let page = balancer.metrics().await;
            let count =
                page.lines().find_map(|line| line.strip_prefix("ksr_client_reconnects_total{view=\"default\"} "));
            assert!(count.unwrap().parse::<u32>().unwrap() >= round);
        }
        assert_eq!(Client::dial("", secret.folder()).unwrap().clusters().await.unwrap(), ["default"]);
        ksr.terminate().await;
        for balancer in &balancers {
            balancer.wait_for_staleness("default", Some("disconnected")).await;
        }
        secret.replace();
    }
    assert!(processes.iter().all(|process| process.log().contains("the view is current")));
}

#[tokio::test]
async fn a_setting_that_cannot_work_is_refused_with_its_cause() {
    let secret = Certificates::issue();
    let folder = secret.folder().to_str().unwrap();
    let other = Certificates::issue();
    std::fs::copy(secret.folder().join("tls.key"), other.folder().join("tls.key")).unwrap();
    for (address, folder, says) in [
        ("", "", "at least one"),
        ("", folder, "endpoint"),
        ("ftp://127.0.0.1:1", "", "is not an endpoint"),
        ("127.0.0.1:99999", "", "port"),
        ("127.0.0.1:0", "", "port"),
        ("user:hunter2@127.0.0.1:1", "", "user name"),
        ("http://127.0.0.1:1", folder, "would ignore"),
        ("127.0.0.1:1", &format!("{folder}/missing"), "missing/ca.crt"),
        ("127.0.0.1:1", other.folder().to_str().unwrap(), "its own key"),
    ] {
        for balancer in Balancer::both(KSR, &[("ETCD", address), ("SECRET_FOLDER", folder)]) {
            let process = balancer.start();
            eventually("it exits", async || process.has_exited()).await;
            assert!(process.log().contains(says) && !process.log().contains("hunter2"), "{says}: {}", process.log());
        }
    }
}

#[tokio::test]
async fn the_clusters_of_a_root_are_listed() {
    let mut etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    for key in ["east/pods/a/b", "east/status/x", "east-2/identity", "_shared/x/y", "stray", "west/identity"] {
        store.put(&format!("/ksr/v1/{key}"), "").await;
    }
    store.put("/other/v1/north/identity", "").await;
    let client = Client::dial(&etcd.endpoint(), "").unwrap();
    assert_eq!(client.clusters().await.unwrap(), ["east", "east-2", "west"]);
    assert_eq!(client.clone().with_cluster("/other", "any").unwrap().clusters().await.unwrap(), ["north"]);
    etcd.stop();
    assert!(client.clusters().await.unwrap_err().to_string().contains("cannot reach etcd"));
}
