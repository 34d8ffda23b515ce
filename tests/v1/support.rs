//! Provides what these tests share.

use std::fmt::Debug;
use std::time::Duration;

use harness::objects::id;
use harness::{Ksr, Kube, Store, Tenant, V1, eventually_eq};
use ksr::client::{Batch, Event, Resource, Stale, State, View, Watch};
use serde::Serialize;
use serde_json::Value;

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
