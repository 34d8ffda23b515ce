//! Runs the follower's scripted histories on a real etcd. The Go client's tests read the same histories.

use std::collections::BTreeMap;
use std::convert::Infallible;

use futures_util::{StreamExt, stream};
use harness::cases::{self, items, sorted_texts};
use harness::etcd_client::{PutOptions, Txn, TxnOp};
use harness::{Etcd, GrpcProxy, Relay, Store, V1};
use ksr::client::{Client, Direction, Stale, State, View};
use ksr::v1::{Pod, Protocol};
use serde_json::{Value, json};

use crate::support::Heartbeats;

const BALLAST: usize = 100_000;

/// Writes a step in one transaction. The large pod is written with every `complete` marker.
async fn write(store: &Store, step: &Value) {
    let mut operations = Vec::new();
    let large = format!("{V1}pods/large/pod");
    for (key, value) in cases::writes(step) {
        let name = key.rsplit('/').next().unwrap();
        let mut options = None;
        let Some(mut value) = value else {
            operations.push(TxnOp::delete(key, None));
            continue;
        };
        if name == "live" || key.contains("/behind/") {
            options = Some(PutOptions::new().with_lease(store.0.lease_client().grant(600, None).await.unwrap().id()));
        } else if name == "complete" && store.get(&large).await.is_none() {
            let pod = json!({"metadata": {"name": "pod"}, "hostname": "x".repeat(BALLAST)});
            operations.push(TxnOp::put(&*large, pod.to_string(), None));
        } else if let Some(node) = step["write"][&key[V1.len()..]].as_str() {
            value = json!({"metadata": {"name": name}, "node": node}).to_string().into();
        }
        operations.push(TxnOp::put(key, value, options));
    }
    store.0.kv_client().txn(Txn::new().and_then(operations)).await.unwrap();
}

fn objects(state: Option<&State>, is_firewall: bool) -> BTreeMap<String, String> {
    let Some(state) = state else { return BTreeMap::new() };
    let short = |name: &str| Some(name.strip_prefix("shop/")?.to_owned());
    if !is_firewall {
        return state.objects::<Pod>().iter().filter_map(|(key, pod)| Some((short(key)?, pod.node.clone()))).collect();
    }
    let admitted = |pod: &str| {
        let allows =
            |last: &u8| state.firewall().allows(pod, Direction::Ingress, [10, 0, 0, *last].into(), Protocol::Tcp, 1);
        (0..5).filter(allows).map(|last| format!("10.0.0.{last}")).collect::<Vec<_>>().join(",")
    };
    state.firewall().pods().filter_map(|pod| Some((short(&pod.name)?, admitted(&pod.name)))).collect()
}

async fn expect(view: &mut View, step: &Value, is_firewall: bool, what: &str) {
    let mut before = objects(view.state(), is_firewall);
    let mut removed = Vec::new();
    loop {
        let batch = tokio::time::timeout(std::time::Duration::from_secs(90), view.next()).await;
        let batch = batch.unwrap_or_else(|_| panic!("{what}: gave up waiting for {step}, at {before:?}"));
        let now = objects(view.state(), is_firewall);
        removed.extend(before.into_keys().filter(|name| !now.contains_key(name)));
        assert!(now.values().all(|value| !sorted_texts(&step["never"]).contains(value)), "{what}: {now:?}");
        let reason = match batch.staleness().map(|staleness| &staleness.reason) {
            None => "",
            Some(Stale::Disconnected(_)) => "disconnected",
            Some(Stale::NoReflector) => "no reflector",
            Some(Stale::Behind) => "behind",
            Some(_) => "incomplete",
        };
        if step["stale"] == reason && step.get("objects").is_none_or(|expected| *expected == json!(now)) {
            removed.sort();
            return assert_eq!(removed, sorted_texts(&step["removed"]), "{what}: {step}");
        }
        before = now;
    }
}

/// Sends the heartbeats of a writer that is running.
async fn send_heartbeats(store: &Store, is_running: bool) -> Infallible {
    if !is_running {
        return std::future::pending().await;
    }
    Heartbeats::of(store).await.run().await
}

async fn run(history: Value, is_behind_proxy: bool) {
    let mut etcd = Etcd::started(&["--heartbeat-interval=20", "--election-timeout=200"]).await;
    let proxy = if is_behind_proxy { Some(GrpcProxy::to(&etcd).await) } else { None };
    let relay = Relay::to(proxy.as_ref().map_or(etcd.port, |proxy| proxy.port)).await;
    let view = Client::new([relay.endpoint()]).unwrap().view();
    let is_firewall = history["firewall"] == true;
    let mut view = if is_firewall { view.firewall("n1") } else { view.all::<Pod>() }.start().unwrap();
    let what = history["name"].to_string();
    let mut backup = None;
    let mut is_running = false;
    for step in items(&history["steps"]) {
        let store = etcd.store().await;
        is_running &= step["do"] != "wipe" && step["do"] != "restore";
        match step["do"].as_str() {
            None if step["write"].is_object() => {
                is_running |= step["write"].as_object().unwrap().keys().any(|key| key.ends_with("/live"));
                write(&store, step).await
            }
            // The first state needs no heartbeat, so the revisions until then are the same in each run.
            None => tokio::select! {
                biased;
                never = send_heartbeats(&store, is_running && view.state().is_some()) => match never {},
                () = expect(&mut view, step, is_firewall, &what) => {}
            },
            Some("cut") => relay.cut(),
            Some("repair") => relay.repair(),
            Some("compact") => _ = store.0.kv_client().compact(store.revision().await, None).await.unwrap(),
            Some("back up") => backup = Some(etcd.back_up()),
            Some("delete all") => store.delete_prefix("/ksr/").await,
            Some("pad") => stream::iter(0..50).for_each(|_| store.put("/other", "")).await,
            Some("wipe") => {
                etcd.wipe();
                etcd.start().await;
            }
            Some("restore") => {
                etcd.restore(backup.as_ref().unwrap());
                etcd.start().await;
            }
            Some(other) => panic!("there is no step {other:?}"),
        }
    }
    assert!(
        history["reads_once"] != true || is_behind_proxy || relay.reply_bytes() / BALLAST == 1,
        "{what}: it read again"
    );
}

async fn run_all(is_behind_proxy: bool) {
    let histories = cases::read("histories.json").into_iter().filter(|each| each["direct"] != true || !is_behind_proxy);
    stream::iter(histories).for_each_concurrent(4, |history| run(history, is_behind_proxy)).await;
}

#[tokio::test]
async fn every_history_holds_directly() {
    run_all(false).await;
}

#[tokio::test]
async fn every_history_holds_behind_the_grpc_proxy() {
    run_all(true).await;
}
