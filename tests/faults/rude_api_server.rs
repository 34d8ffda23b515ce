//! Replies that a real API server cannot be made to give on cue.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::RawQuery;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use harness::{Etcd, Launch, eventually};
use serde_json::json;

use crate::KSR;

/// A protobuf field with up to 127 bytes in it.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len() as u8], bytes].concat()
}

fn enveloped(bytes: &[u8]) -> Vec<u8> {
    [b"k8s\0", &field(2, bytes)[..]].concat()
}

fn framed(event: &[u8]) -> Vec<u8> {
    [&(event.len() as u32).to_be_bytes(), event].concat()
}

#[tokio::test]
async fn it_waits_as_told_and_does_not_list_again() {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let reply = async move |RawQuery(query): RawQuery| {
        let query = query.unwrap_or_default();
        let empty_list = enveloped(&field(1, &field(2, b"5"))).into_response();
        if query == "limit=1" {
            return empty_list;
        }
        let mut seen = seen.lock().unwrap();
        seen.push((if query.contains("watch") { "watch" } else { "list" }, Instant::now()));
        // Status: code 429, and details that say to wait for a second.
        let status = enveloped(&[&field(5, &[5 << 3, 1])[..], &[6 << 3, 0xad, 0x03]].concat());
        match seen.len() {
            2 => empty_list,
            3 => framed(&[field(1, b"ERROR"), field(2, &field(1, &status))].concat()).into_response(),
            4 => framed(&status).into_response(),
            _ => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let kubeconfig = json!({
        "current-context": "fake",
        "clusters": [{"name": "fake", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "users": [{"name": "fake", "user": {}}],
        "contexts": [{"name": "fake", "context": {"cluster": "fake", "user": "fake"}}],
    });
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(reply)).into_future());
    let etcd = Etcd::started(&[]).await;
    let launch = Launch::new(KSR).file("kubeconfig", kubeconfig.to_string()).env("KSR_ETCD_ENDPOINTS", etcd.endpoint());
    let _ksr = launch.args(&["--kubeconfig", "kubeconfig", "--resources", "pods"]).spawn();

    eventually("it has asked six times", async || requests.lock().unwrap().len() >= 6).await;
    let requests = requests.lock().unwrap();
    let verbs: Vec<_> = requests[..6].iter().map(|(verb, _)| *verb).collect();
    assert_eq!(verbs, ["list", "list", "watch", "watch", "watch", "watch"]);
    for refused in [0, 2, 3, 4] {
        assert!(requests[refused + 1].1 - requests[refused].1 >= Duration::from_secs(1), "after request {refused}");
    }
}
