//! Tests a view of several kinds.

use futures_util::StreamExt;
use harness::etcd_client::{Txn, TxnOp};
use harness::objects::{namespaced, node, pod, service, with};
use harness::{Etcd, Relay, Store, V1, World};
use ksr::client::{Client, State, ViewBuilder};
use ksr::v1::{Node, Pod, Service};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn holds_kinds_scopes_and_custom_keys_on_one_connection() {
    let world = World::start(KSR).await;
    let notes = "custom: [{name: notes, resource: configmaps, prefix: /notes/, filter: 'has(object.data) && has(object.data.a)', entries: 'object.data'}]";
    let _ksr = world.ksr().config(&format!("schemas: [v1]\nresources: {{pods-by-node: true}}\n{notes}")).ready().await;
    let on = |name, node| with(pod("default", name), json!({"spec": {"nodeName": node}}));
    let note = namespaced("v1", "ConfigMap", "default", "note", json!({"data": {"a": "1"}}));
    for object in [node("n1"), node("n10"), on("theirs", "n10"), on("mine", "n1"), service("kube-system", "dns"), note]
    {
        world.kube.create(&object).await;
    }
    let relay = Relay::to(world.etcd.port).await;
    let view = Client::new([relay.endpoint()]).unwrap().view().pods_on_node("n1").node("n1");
    let view = view.in_namespace::<Service>("default").in_namespace::<Service>("kube-system");
    let mut view = view.custom("notes", "/notes/").start().unwrap();
    assert!(view.state().is_none());
    let keys = |state: &State| {
        let objects = state.objects::<Pod>().keys().chain(state.objects::<Node>().keys());
        objects.chain(state.objects::<Service>().keys()).chain(state.custom().keys()).cloned().collect::<Vec<_>>()
    };
    let expected = ["default/mine", "n1", "default/kubernetes", "kube-system/dns", "/notes/a"];
    let batches = until_current(&mut view, |state| keys(state) == expected).await;
    assert_eq!(batches.iter().filter(|batch| batch.is_first_state()).count(), 1);

    let revision = view.state().unwrap().revision();
    world.kube.label(&node("n10"), "rack", "1").await;
    world.kube.label(&node("n1"), "rack", "2").await;
    let batch = StreamExt::next(&mut view).await.unwrap();
    let [change] = batch.changes::<Node>() else { panic!("{batch:?}") };
    let racks = [&change.old, &change.new].map(|node| node.as_ref()?.metadata.as_ref()?.labels.get("rack").cloned());
    assert_eq!(racks, [None, Some("2".to_owned())]);
    assert!(view.state().unwrap().revision() > revision);
    assert_eq!(relay.connections(), 1);
}

/// Sets up two complete custom prefixes, which the test writes itself.
async fn two_prefixes(etcd: &Etcd) -> (Store, ViewBuilder) {
    let store = etcd.store().await;
    for name in ["a", "b"] {
        store.put(&format!("{V1}status/custom/{name}/complete"), "").await;
    }
    (store, Client::new([etcd.endpoint()]).unwrap().view().custom("a", "/a/").custom("b", "/b/"))
}

async fn write_both(store: &Store, number: u32) {
    let put = |key| TxnOp::put(key, number.to_string(), None);
    store.0.kv_client().txn(Txn::new().and_then([put("/a/key"), put("/b/key")])).await.unwrap();
}

#[tokio::test]
async fn no_state_has_half_a_transaction() {
    let etcd = Etcd::started(&[]).await;
    let (store, view) = two_prefixes(&etcd).await;
    let mut view = view.start().unwrap();
    let writes = async {
        for number in 0..=500 {
            write_both(&store, number).await;
        }
    };
    let reads = batches_until(&mut view, |state, _| {
        let [a, b] = ["/a/key", "/b/key"].map(|key| state?.custom().get(key));
        assert_eq!(a, b);
        a.is_some_and(|value| **value == b"500")
    });
    assert!(tokio::join!(writes, reads).1.len() > 10);
}

#[tokio::test]
async fn a_slow_agent_gets_one_change_for_each_key() {
    let etcd = Etcd::started(&[]).await;
    let (store, view) = two_prefixes(&etcd).await;
    write_both(&store, 0).await;
    let mut view = view.start().unwrap();
    view.next().await;
    for number in 1..=100 {
        write_both(&store, number).await;
        store.put("/a/brief", "").await;
        store.delete("/a/brief").await;
    }
    let is_done = |state: &State| state.custom().len() == 2 && *state.custom()["/a/key"] == b"100";
    let batches = batches_until(&mut view, |state, _| state.is_some_and(is_done)).await;
    let first = &batches[0].custom_changes();
    assert!(first.len() <= 3 && first.iter().any(|change| change.old.as_deref().is_some_and(|old| old == b"0")));
    assert!(batches.len() < 50);
}

#[tokio::test]
async fn a_value_that_cannot_be_decoded_is_reported_by_its_key() {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    let key = format!("{V1}pods/shop/web");
    store.put(&key, "junk").await;
    store.put(&format!("{V1}status/pods/complete"), "").await;
    let mut view =
        Client::new([etcd.endpoint()]).unwrap().view().all::<Pod>().in_namespace::<Pod>("shop").start().unwrap();
    assert_eq!(view.next().await.undecodable().iter().map(|each| &each.key).collect::<Vec<_>>(), [&key]);
    assert!(view.state().unwrap().objects::<Pod>().is_empty());
}

#[tokio::test]
async fn a_view_that_cannot_work_is_refused() {
    let view = || Client::new([format!("127.0.0.1:{}", harness::free_port())]).unwrap().view();
    for (view, says) in [
        (view(), "empty"),
        (view().in_namespace::<Pod>("Shop"), "no namespace can be called \"Shop\""),
        (view().backends(""), "no node can be called"),
        (view().all::<Pod>().pods_on_node("n1"), "either by node or by namespace"),
        (view().pods_on_node("n1").pods_on_node("n2"), "one node"),
        (view().custom("notes", "/"), "overlaps /ksr/v1/"),
        (view().custom("west/custom/notes", "/notes/"), "its `name` setting"),
    ] {
        let error = view.start().unwrap_err().to_string();
        assert!(error.contains(says), "{error}");
    }
}

#[tokio::test]
async fn a_shared_prefix_is_whole_only_when_every_cluster_says_so_of_that_prefix() {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    let mark = async |cluster: &str, prefix: &str| {
        store.put(&format!("/ksr/v1/{cluster}/status/custom/dns/complete"), json!({"prefix": prefix}).to_string()).await
    };
    mark("default", "/dns/").await;
    mark("west", "/elsewhere/").await;
    let view = Client::new([etcd.endpoint()]).unwrap().view().custom("dns", "/dns/").custom("west/dns", "/dns/");
    let mut view = view.start().unwrap();
    assert_eq!(view.next().await.staleness().unwrap().to_string(), "the store is not complete, for /dns/");
    store.put("/dns/west", "").await;
    mark("west", "/dns/").await;
    batches_until(&mut view, |state, _| state.is_some_and(|state| state.custom().len() == 1)).await;

    store.delete("/ksr/v1/west/status/custom/dns/complete").await;
    store.delete("/dns/west").await;
    store.put("/dns/later", "").await;
    batches_until(&mut view, |state, _| state.unwrap().custom().contains_key("/dns/later")).await;
    assert!(view.state().unwrap().custom().contains_key("/dns/west"));
}

#[tokio::test]
async fn a_custom_view_takes_a_root_that_ends_like_the_schemas_name() {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    store.put("/ksr-v1/v1/default/status/custom/a/complete", "").await;
    store.put("/a/key", "1").await;
    let client = Client::new([etcd.endpoint()]).unwrap().with_cluster("/ksr-v1", "default").unwrap();
    let mut view = client.view().custom("a", "/a/").start().unwrap();
    batches_until(&mut view, |state, _| state.is_some_and(|state| state.custom().len() == 1)).await;
}
