//! Provides what these tests share.

use std::convert::Infallible;
use std::fmt::Debug;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use harness::etcd_client::{PutOptions, Txn, TxnOp};
use harness::objects::{id, pod, with};
use harness::{Agent, Fleet, Ksr, Kube, Store, Tenant, V1, eventually_eq, tool};
use ksr::client::{Batch, Event, Resource, Stale, State, View, Watch};
use serde::Serialize;
use serde_json::{Value, json};

pub const KSR: &str = env!("CARGO_BIN_EXE_ksr");

/// Starts a tenant and its ksr, with `yaml` added to the configuration.
pub async fn reflected(yaml: &str) -> (Tenant, Ksr) {
    let tenant = Tenant::start(KSR).await;
    let ksr = start(&tenant, yaml).await;
    (tenant, ksr)
}

pub async fn start(tenant: &Tenant, yaml: &str) -> Ksr {
    let ksr = tenant.ksr_with(yaml).args(&["--schema", "v1"]).spawn();
    ksr.wait_until_leading().await;
    ksr
}

pub fn key<R: Resource>(object: &Value) -> String {
    format!("{V1}{}/{}", R::PLURAL, id(object))
}

/// Returns the protobuf value of an object's key in its JSON form, or null if there is none.
pub async fn stored<R: Resource + Serialize>(store: &Store, object: &Value) -> Value {
    let value = store.get(&key::<R>(object)).await.map(|kv| R::decode(kv.value()).unwrap());
    serde_json::to_value(value).unwrap()
}

/// Waits until the whole message, apart from its metadata, equals `expected`.
pub async fn becomes<R: Resource + Serialize>(store: &Store, object: &Value, expected: Value) {
    let body = async || {
        let mut message = stored::<R>(store, object).await;
        message.as_object_mut().map(|fields| fields.remove("metadata"));
        message
    };
    eventually_eq(&format!("{} is right", key::<R>(object)), body, expected).await;
}

/// Returns the server's minor version, such as 34 for Kubernetes 1.34. Older servers drop the fields that they do not
/// know.
pub async fn minor_version(kube: &Kube) -> u32 {
    kube.get("/version").await["gitVersion"].as_str().unwrap().split('.').nth(1).unwrap().parse().unwrap()
}

/// Returns the events up to and including the one after which `done` holds.
pub async fn events_until<R: Resource + Debug>(
    watch: &mut Watch<R>,
    done: impl Fn(&Watch<R>, &Event<R>) -> bool,
) -> Vec<Event<R>> {
    let mut events = Vec::new();
    while !events.last().is_some_and(|event| done(watch, event)) {
        let event = tokio::time::timeout(Duration::from_secs(90), watch.next()).await;
        events.push(event.unwrap_or_else(|_| panic!("gave up waiting, after {:?}", summaries(&events))));
    }
    events
}

/// Waits until the watch is fresh and holds objects of exactly these names.
pub async fn until_fresh_with<R: Resource + Debug>(watch: &mut Watch<R>, expected: &[&str]) -> Vec<Event<R>> {
    events_until(watch, |watch, _| watch.is_fresh() && names(watch) == expected).await
}

pub fn names<R: Resource>(watch: &Watch<R>) -> Vec<&str> {
    watch.objects().into_iter().flatten().map(|(_, object)| object.metadata().unwrap().name.as_str()).collect()
}

/// Returns a short description of each event about objects.
pub fn summaries<R>(events: &[Event<R>]) -> Vec<String> {
    let name = |key: &str| key.rsplit('/').next().unwrap().to_owned();
    let short = |event: &Event<R>| match event {
        Event::Snapshot(all) => Some(format!("snapshot of {}", all.len())),
        Event::Put { key, .. } => Some(format!("put {}", name(key))),
        Event::Delete { key, .. } => Some(format!("delete {}", name(key))),
        Event::Undecodable { key, .. } => Some(format!("undecodable {}", name(key))),
        _ => None,
    };
    events.iter().filter_map(short).collect()
}

/// Returns the batches up to and including the one after which `done` holds.
pub async fn batches_until(view: &mut View, done: impl Fn(Option<&State>, &Batch) -> bool) -> Vec<Batch> {
    let mut batches = Vec::new();
    while !batches.last().is_some_and(|batch| done(view.state(), batch)) {
        let batch = tokio::time::timeout(Duration::from_secs(90), view.next()).await;
        batches.push(batch.unwrap_or_else(|_| panic!("gave up waiting, after {:?}", batches.last())));
    }
    batches
}

/// Waits until the view is current and `done` holds.
pub async fn until_current(view: &mut View, done: impl Fn(&State) -> bool) -> Vec<Batch> {
    batches_until(view, |state, _| state.is_some_and(|state| state.staleness().is_none() && done(state))).await
}

pub async fn until_stale(view: &mut View, is_reason: impl Fn(&Stale) -> bool) -> Vec<Batch> {
    batches_until(view, |_, batch| batch.staleness().is_some_and(|staleness| is_reason(&staleness.reason))).await
}

/// Returns the names of the objects that the batches removed.
pub fn removed<R: Resource>(batches: &[Batch]) -> Vec<&str> {
    let changes = batches.iter().flat_map(Batch::changes::<R>).filter(|change| change.new.is_none());
    changes.map(|change| change.key.rsplit('/').next().unwrap()).collect()
}

/// This stands in for ksr's heartbeats, in the tests that write the keys themselves.
pub struct Heartbeats {
    store: Store,
    pub lease: i64,
}

impl Heartbeats {
    pub async fn of(store: &Store) -> Self {
        Self { store: store.clone(), lease: store.0.lease_client().grant(600, None).await.unwrap().id() }
    }

    pub async fn run(self) -> Infallible {
        loop {
            let value = json!({"currentUntilUnixMs": UNIX_EPOCH.elapsed().unwrap().as_millis() as u64}).to_string();
            let put = |folder| {
                let options = PutOptions::new().with_lease(self.lease);
                TxnOp::put(format!("{V1}status/heartbeat/{folder}"), &*value, Some(options))
            };
            // The write fails while a test has stopped etcd.
            let _ = self.store.0.kv_client().txn(Txn::new().and_then(["pods", "firewall"].map(put))).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

/// Starts the same agents in Rust and in Go.
pub fn fleets(endpoints: &[String], login: &str, nodes: &[String]) -> [Fleet; 2] {
    let programs = [Path::new(KSR).with_file_name("examples/fleet"), tool("go-fleet")];
    programs.map(|program| Fleet::start(&program, endpoints, login, nodes))
}

pub async fn until_all(fleets: &[Fleet], what: &str, holds: impl Fn(&Agent) -> bool) {
    for (fleet, language) in fleets.iter().zip(["Rust", "Go"]) {
        fleet.until(&format!("in {language} {what}"), &holds).await;
    }
}

/// With these settings, ksr reflects only the firewall.
pub const FIREWALL: [&str; 4] = ["--schema", "v1", "--resources", "firewall"];

pub fn on_n1(name: &str) -> Value {
    with(pod("default", name), json!({"spec": {"nodeName": "n1"}}))
}

/// Waits until every firewall agent is current, and has pods of exactly these names.
pub async fn until_all_have(fleets: &[Fleet], names: &[&str]) {
    let has_them =
        |agent: &Agent| agent.contents.pods.keys().filter_map(|pod| pod.rsplit('/').next()).eq(names.to_vec());
    until_all(fleets, &format!("are current with {names:?}"), |agent| agent.is_current() && has_them(agent)).await;
}
