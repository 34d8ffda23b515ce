//! Tests replies that a real API server cannot be made to send on cue.

use std::future::ready;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use harness::{Etcd, Launch, eventually, eventually_eq};
use serde_json::json;

use crate::{KSR, key};

/// Encodes a protobuf field of up to 127 bytes.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len() as u8], bytes].concat()
}

fn enveloped(bytes: &[u8]) -> Vec<u8> {
    [b"k8s\0", &field(2, bytes)[..]].concat()
}

fn framed(event: &[u8]) -> Vec<u8> {
    [&(event.len() as u32).to_be_bytes(), event].concat()
}

fn empty_list() -> Response {
    enveloped(&field(1, &field(2, b"5"))).into_response()
}

fn silent_watch() -> Response {
    let never = futures_util::stream::pending::<Result<Vec<u8>, std::io::Error>>();
    axum::body::Body::from_stream(never).into_response()
}

/// Returns a watch that lasts long enough to count as healthy, and then ends cleanly.
fn healthy_watch() -> Response {
    let end = async {
        tokio::time::sleep(Duration::from_secs(6)).await;
        Ok::<_, std::io::Error>(Vec::new())
    };
    axum::body::Body::from_stream(futures_util::stream::once(end)).into_response()
}

/// Points ksr at a server that reports its cluster's identity, and passes every other request to `reply`.
async fn against<F>(etcd: &Etcd, reply: impl Fn(String) -> F + Clone + Send + Sync + 'static) -> Launch
where
    F: Future<Output = Response> + Send,
{
    let reply = move |url: Uri| {
        let reply = reply.clone();
        async move {
            match url.path() {
                "/api/v1/namespaces" => json!({"items": [{"metadata": {"uid": "fake"}}]}).to_string().into_response(),
                _ => reply(url.to_string()).await,
            }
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
    let launch = Launch::new(KSR).file("kubeconfig", kubeconfig.to_string()).env("KSR_ETCD_ENDPOINTS", etcd.endpoint());
    launch.args(&["--kubeconfig", "kubeconfig"])
}

#[tokio::test]
async fn it_waits_as_told_and_does_not_list_again() {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let reply = move |url: String| {
        if url.ends_with("?limit=1") {
            return ready(empty_list());
        }
        let mut seen = seen.lock().unwrap();
        seen.push((if url.contains("watch") { "watch" } else { "list" }, Instant::now()));
        // This Status has the code 429, and details that say to wait for a second.
        let status = enveloped(&[&field(5, &[5 << 3, 1])[..], &[6 << 3, 0xad, 0x03]].concat());
        ready(match seen.len() {
            2 => empty_list(),
            3 => framed(&[field(1, b"ERROR"), field(2, &field(1, &status))].concat()).into_response(),
            4 => framed(&status).into_response(),
            _ => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        })
    };
    let etcd = Etcd::started(&[]).await;
    let _ksr = against(&etcd, reply).await.args(&["--resources", "pods"]).spawn();

    eventually("it has asked six times", async || requests.lock().unwrap().len() >= 6).await;
    let requests = requests.lock().unwrap();
    let verbs: Vec<_> = requests[..6].iter().map(|(verb, _)| *verb).collect();
    assert_eq!(verbs, ["list", "list", "watch", "watch", "watch", "watch"]);
    for refused in [0, 2, 3, 4] {
        assert!(requests[refused + 1].1 - requests[refused].1 >= Duration::from_secs(1), "after request {refused}");
    }
}

#[tokio::test]
async fn a_list_whose_reply_starts_after_40_seconds_completes() {
    let reply = async |url: String| {
        if url.contains("watch") {
            return silent_watch();
        }
        tokio::time::sleep(Duration::from_secs(40)).await;
        empty_list()
    };
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    let stale = key("pod", "default", "stale");
    store.put(&stale, "{}").await;
    let ksr = against(&etcd, reply).await.args(&["--resources", "pods"]).ready().await;
    assert!(store.get(&stale).await.is_none());
    assert_eq!(ksr.metric("ksr_errors_total").await, 0.0);
}

#[tokio::test]
async fn one_miss_by_discovery_deletes_nothing_also_for_a_resource_that_came_late() {
    let discoveries = Arc::new(AtomicUsize::new(0));
    let counted = discoveries.clone();
    let reply = move |url: String| {
        let json = |value: serde_json::Value| value.to_string().into_response();
        let widget = json!({"metadata": {"name": "kept", "resourceVersion": "5"}});
        ready(match url.as_str() {
            // Discovery omits the resource twice, lists it once, omits it once more, and then lists it for good.
            "/apis/example.com/v1" if matches!(counted.fetch_add(1, SeqCst), 0 | 1 | 3) => {
                StatusCode::NOT_FOUND.into_response()
            }
            "/apis/example.com/v1" => json(json!({"resources": [{"name": "widgets", "kind": "Widget"}]})),
            // The end of the first watch makes ksr ask discovery again.
            _ if url.contains("watch") && counted.load(SeqCst) == 3 => healthy_watch(),
            _ if url.contains("watch") => silent_watch(),
            _ => json(json!({"metadata": {"resourceVersion": "5"}, "items": [widget]})),
        })
    };
    let etcd = Etcd::started(&[]).await;
    let config = "schemas: []\ncustom: [{name: w, resource: widgets.example.com, version: v1, prefix: /w/}]";
    let ksr = against(&etcd, reply).await.config(config).spawn();

    eventually_eq("the miss is past", async || discoveries.load(SeqCst), 5).await;
    ksr.wait_for_state("custom/w", "synced").await;
    assert_eq!(etcd.store().await.history("/w/kept").await.len(), 1);
}

#[tokio::test]
async fn a_resync_that_is_asked_for_during_a_list_or_a_wait_is_made() {
    let lists = Arc::new(AtomicUsize::new(0));
    let (release, released) = tokio::sync::watch::channel(false);
    let counted = lists.clone();
    let reply = move |url: String| {
        let lists = counted.clone();
        let mut released = released.clone();
        async move {
            match lists.load(SeqCst) {
                2 if url.contains("watch") => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3")]).into_response(),
                _ if url.contains("watch") => silent_watch(),
                _ => {
                    lists.fetch_add(usize::from(!url.ends_with("?limit=1")), SeqCst);
                    released.wait_for(|released| *released).await.unwrap();
                    empty_list()
                }
            }
        }
    };
    let etcd = Etcd::started(&[]).await;
    let ksr = against(&etcd, reply).await.args(&["--resources", "pods", "--debug-routes"]).spawn();
    let resync = async || assert_eq!(ksr.request(harness::reqwest::Method::POST, "/debug/resync").await.0, 202);

    eventually_eq("the first list is under way", async || lists.load(SeqCst), 1).await;
    resync().await;
    ksr.wait_for_log("resyncing on request").await;
    release.send_replace(true);
    ksr.wait_for_state("contiv/pods", "failed").await;
    assert_eq!(lists.load(SeqCst), 2);

    resync().await;
    ksr.wait_until_ready().await;
    assert_eq!(lists.load(SeqCst), 3);
}

#[tokio::test]
async fn a_watch_that_ends_in_good_order_is_renewed_with_no_list_log_line_or_change_of_markers() {
    let lists = Arc::new(AtomicUsize::new(0));
    let watches = Arc::new(AtomicUsize::new(0));
    let counted = (lists.clone(), watches.clone());
    let reply = move |url: String| {
        if !url.contains("watch") {
            counted.0.fetch_add(usize::from(!url.ends_with("?limit=1")), SeqCst);
            return ready(empty_list());
        }
        counted.1.fetch_add(1, SeqCst);
        ready(healthy_watch())
    };
    let etcd = Etcd::started(&[]).await;
    let launch = against(&etcd, reply).await.config("etcd: {lease: 60s, operation-timeout: 30s}");
    let ksr = launch.args(&["--schema", "v1", "--resources", "pods"]).ready().await;
    ksr.wait_for_log("synced").await;
    let store = etcd.store().await;
    let traces = async || (ksr.log(), store.revisions("/ksr/v1/default/status/pods/").await);
    let before = traces().await;

    eventually("it has renewed twice", async || watches.load(SeqCst) > 2).await;
    assert_eq!((traces().await, lists.load(SeqCst)), (before, 1));
}

#[tokio::test]
async fn a_pod_that_cannot_be_decoded_keeps_its_key_by_node_through_a_restart() {
    let is_broken = Arc::new(AtomicBool::new(false));
    let etcd = Etcd::started(&[]).await;
    let broken = is_broken.clone();
    let reply = move |url: String| {
        // When broken, the node's name is a number.
        let spec = if broken.load(SeqCst) { vec![10 << 3, 1] } else { field(10, b"n1") };
        let pod = [field(1, &[field(1, b"odd"), field(3, b"shop"), field(6, b"5")].concat()), field(2, &spec)].concat();
        let list = enveloped(&[field(1, &field(2, b"5")), field(2, &pod)].concat());
        ready(if url.contains("watch") { silent_watch() } else { list.into_response() })
    };
    for not_stored in [0.0, 1.0, 1.0] {
        let launch = against(&etcd, reply.clone()).await.args(&["--schema", "v1", "--resources", "pods-by-node"]);
        let mut ksr = launch.ready().await;
        assert_eq!(ksr.metric("ksr_objects_not_stored").await, not_stored);
        ksr.terminate().await;
        is_broken.store(true, SeqCst);
    }
    assert_eq!(etcd.store().await.history("/ksr/v1/default/pods-by-node/n1/shop/odd").await.len(), 1);
}

#[tokio::test]
async fn a_resource_whose_versions_are_not_numbers_is_reflected_and_resumed() {
    let thing = |name, version| json!({"metadata": {"name": name, "resourceVersion": version}});
    let reply = move |url: String| {
        let event = |kind, object| format!("{}\n", json!({"type": kind, "object": object})).into_response();
        let resources = json!({"resources": [{"name": "things", "kind": "Thing", "verbs": ["list", "watch"]}]});
        ready(match url {
            _ if url.contains("resourceVersion=12%2F34") => event("ADDED", thing("second", "9/9")),
            _ if url.contains("resourceVersion=9%2F9") => event("DELETED", thing("first", "007")),
            _ if url.contains("resourceVersion=007") => event("ADDED", thing("third", "x")),
            _ if url.contains("watch") => silent_watch(),
            _ if url.contains("/things") => {
                json!({"items": [thing("first", "1/1")], "metadata": {"resourceVersion": "12/34"}})
                    .to_string()
                    .into_response()
            }
            _ => resources.to_string().into_response(),
        })
    };
    let etcd = Etcd::started(&[]).await;
    let config = "{schemas: [], custom: [{name: things, resource: things.example.com, version: v1, prefix: /things/}]}";
    let store = etcd.store().await;
    let ksr = against(&etcd, reply).await.config(config).spawn();
    eventually_eq("each change has come", async || store.keys("/things/").await, ["second", "third"]).await;
    ksr.wait_for_state("custom/things", "synced").await;
}
