//! Tests a misbehaving log reader, admin port client or terminal.

use std::process::Stdio;

use harness::objects::namespaced;
use harness::{Launch, Relay, Tenant, eventually, eventually_eq, free_port};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::{KSR, Pods};

const ELECTION: &str = "/contiv-ksr/election/";

#[tokio::test]
async fn with_a_log_that_nobody_reads_it_carries_on_counts_the_lines_and_stops() {
    let tenant = Tenant::start(KSR).await;
    // ksr logs a warning for each object that an entry fails on.
    for name in 0..150 {
        tenant.kube.create(&namespaced("v1", "ConfigMap", &tenant.namespace, &format!("c{name}"), json!({}))).await;
    }
    let entry = |name| json!({"name": format!("c{name}"), "resource": "configmaps", "prefix": format!("/c{name}/"), "filter": "1"});
    let entries: serde_json::Value = (0..40).map(entry).collect();
    let (_reader, writer) = std::io::pipe().unwrap();
    let port = free_port();
    let launch = tenant.ksr_with(&format!("http: {{listen: '127.0.0.1:{port}'}}\ncustom: {entries}"));
    let mut ksr = launch.spawn_as_is(port, Some(Stdio::from(writer)));
    ksr.wait_until_ready().await;
    eventually("lines are dropped", async || ksr.metric("ksr_log_lines_dropped_total").await > 0.0).await;

    tenant.add("web").await;
    tenant.arrives("web", 0).await;
    assert!(ksr.terminate().await.success());
    assert_eq!(tenant.store.count(ELECTION).await, 0);
}

#[tokio::test]
async fn clients_that_ask_and_never_read_leave_descriptors_for_etcd_and_are_dropped() {
    let tenant = Tenant::start(KSR).await;
    let relay = Relay::to(tenant.etcd.port).await;
    let ksr = tenant.ksr().env("KSR_ETCD_ENDPOINTS", relay.endpoint()).ready().await;
    let at_rest = ksr.descriptors();
    ksr.limit_descriptors(64);

    let mut clients = Vec::new();
    for _ in 0..100 {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(1024).unwrap();
        let mut client: TcpStream = socket.connect(ksr.url["http://".len()..].parse().unwrap()).await.unwrap();
        client.write_all(&b"GET / HTTP/1.1\r\nHost: ksr\r\n\r\n".repeat(1000)).await.unwrap();
        clients.push(client);
    }
    eventually("they hold connections", async || ksr.descriptors() > at_rest + 20).await;
    relay.reset();
    tenant.add("web").await;
    tenant.arrives("web", 0).await;
    assert_eq!(ksr.get("/livez").await.0, 200);
    assert!(!ksr.log().contains("Too many open files"));
    eventually("they have timed out", async || ksr.descriptors() <= at_rest + 2).await;
}

#[tokio::test]
async fn sighup_stops_it_cleanly_except_under_nohup() {
    let tenant = Tenant::start(KSR).await;
    // The tests themselves may run under nohup.
    let launch = |disposition| {
        let launch = Launch::new("/usr/bin/env").args(&[disposition, KSR]).config("etcd: {lease: 10m}");
        launch.env("KSR_KUBECONFIG", tenant.api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", tenant.etcd.endpoint())
    };
    let mut ksr = launch("--default-signal=HUP").ready().await;
    ksr.hang_up();
    assert!(ksr.exit().await.success());
    assert_eq!(tenant.store.count(ELECTION).await, 0);

    let ksr = launch("--ignore-signal=HUP").ready().await;
    ksr.hang_up();
    tenant.add("web").await;
    tenant.arrives("web", 0).await;
    eventually_eq("it still leads", async || ksr.status().await["is_leader"].clone(), true).await;
    assert!(!ksr.log().contains("stopping"));
}
