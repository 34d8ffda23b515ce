//! Tests the `addresses` reflector, its client and `ksr whois`.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use harness::etcd_client::PutOptions;
use harness::objects::{node, pod, service, with};
use harness::{Distance, Etcd, Launch, Relay, V1, World, eventually, eventually_eq, free_port};
use ksr::client::{Batch, Client, Lookup, State, View};
use ksr::v1::Node;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{KSR, batches_until};

const CONFIG: &str = "{schemas: [v1], addresses: {labels: [app]}}";

fn launch(world: &World) -> Launch {
    world.ksr().config(CONFIG).args(&["--resources", "addresses"])
}

fn running(name: &str, addresses: &[&str], since: &str) -> Value {
    let conditions = json!([
        {"type": "PodReadyToStartContainers", "status": "True", "lastTransitionTime": since},
        {"type": "Ready", "status": "True"},
    ]);
    let ips = Vec::from_iter(addresses.iter().map(|ip| json!({"ip": ip})));
    let status = json!({"phase": "Running", "podIP": addresses[0], "podIPs": ips, "conditions": conditions});
    with(pod("default", name), json!({"spec": {"nodeName": "n1"}, "status": status}))
}

fn owned_by(kind: &str, name: &str, labels: Value) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": true});
    json!({"metadata": {"ownerReferences": [owner], "labels": labels}})
}

async fn add_node(world: &World) -> Value {
    let more = json!({
        "metadata": {"labels": {"topology.kubernetes.io/zone": "east-1"}},
        "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}, {"type": "Hostname", "address": "n1"}]},
    });
    world.kube.create(&with(node("n1"), more)).await
}

async fn whois(world: &World, address: &str) -> Value {
    launch(world).args(&["whois", address, "-o", "json"]).run().await.json()["addresses"][0].take()
}

/// Waits until the address has all the fields of `expected`.
async fn becomes(world: &World, address: &str, expected: Value) {
    let fields = async || {
        let found = whois(world, address).await;
        Value::from_iter(expected.as_object().unwrap().keys().map(|field| (field.clone(), found[field].clone())))
    };
    eventually_eq(&format!("{address} is right"), fields, expected.clone()).await;
}

const EARLY: &str = "2026-01-01T00:00:00Z";

#[tokio::test]
async fn each_address_has_its_object_with_its_workload_and_zone() {
    let world = World::start(KSR).await;
    let refused = launch(&world).args(&["whois", "10.1.0.1"]).run().await;
    assert!(refused.code == 2 && refused.stderr.contains("addresses: true"), "{refused:?}");
    let _ksr = launch(&world).ready().await;
    let labels = json!({"app": "web", "tier": "front", "pod-template-hash": "7d9f"});
    let web = with(running("web", &["10.1.0.1", "fd00::1"], EARLY), owned_by("ReplicaSet", "web-7d9f", labels));
    let web = world.kube.create(&with(web, json!({"spec": {"serviceAccountName": "front"}}))).await;
    let n1 = add_node(&world).await;
    let expected = json!({
        "kind": "pod", "namespace": "default", "name": "web", "uid": web["metadata"]["uid"], "node": "n1", "zone": "east-1",
        "workload_kind": "Deployment", "workload_name": "web", "service_account": "front", "labels": {"app": "web"},
        "since": EARLY, "since_is_exact": true,
    });
    becomes(&world, "10.1.0.1", expected.clone()).await;
    becomes(&world, "[FD00:0::1]:80", expected).await;

    for (number, (kind, name, workload)) in
        [("ReplicaSet", "bare-7d9f", "ReplicaSet"), ("StatefulSet", "db", "StatefulSet"), ("Job", &"x".repeat(300), "")]
            .into_iter()
            .enumerate()
    {
        let address = format!("10.1.1.{number}");
        world
            .kube
            .create(&with(running(&format!("p{number}"), &[&address], EARLY), owned_by(kind, name, json!({}))))
            .await;
        becomes(&world, &address, json!({"kind": "pod", "workload_kind": workload})).await;
    }
    world.kube.create(&with(running("agent", &["192.0.2.1"], EARLY), json!({"spec": {"hostNetwork": true}}))).await;
    let external = Vec::from_iter((0..100).map(|number| format!("198.51.100.{number}")));
    let spec = json!({"clusterIP": "10.96.0.7", "externalIPs": ([vec!["10.1.0.1".to_owned()], external].concat())});
    world.kube.create(&with(service("default", "shop"), json!({"spec": spec}))).await;
    becomes(&world, "10.96.0.7", json!({"kind": "service", "name": "shop", "external": false})).await;
    becomes(&world, "198.51.100.1", json!({"kind": "service", "external": true})).await;
    assert_eq!(world.store.count(&format!("{V1}addresses/198.")).await, 63);
    becomes(&world, "192.0.2.1", json!({"kind": "node", "name": "n1", "zone": "east-1"})).await;

    // None of these changes is part of a value.
    let before = world.store.revisions(&format!("{V1}addresses/10.1.0.1")).await;
    world.kube.label(&web, "tier", "back").await;
    let not_ready = json!([web["status"]["conditions"][0], {"type": "Ready", "status": "False"}]);
    world.kube.set_status(&web, json!({"conditions": not_ready})).await;
    world.kube.set_status(&running("p0", &[""], EARLY), json!({"phase": "Succeeded"})).await;
    becomes(&world, "10.1.1.0", json!({"kind": null})).await;
    assert_eq!(world.store.revisions(&format!("{V1}addresses/10.1.0.1")).await, before);

    world.kube.label(&n1, "topology.kubernetes.io/zone", "east-2").await;
    becomes(&world, "10.1.0.1", json!({"kind": "pod", "zone": "east-2"})).await;
    for twin in ["a", "b"] {
        world.kube.create(&running(twin, &["10.1.2.1"], EARLY)).await;
    }
    becomes(&world, "10.1.2.1", json!({"kind": "contested", "claimants": ["pod/default/a", "pod/default/b"]})).await;
    let table = launch(&world).args(&["whois", "10.1.0.1", "10.9.9.9"]).run().await;
    assert!(table.code == 1 && table.stdout.contains("Deployment/web") && table.stdout.contains("nobody"), "{table:?}");
    assert_eq!(launch(&world).args(&["whois", "10.1.0.1"]).run().await.code, 0);
    let explained = launch(&world).args(&["explain", "pod/a"]).run().await;
    assert!(explained.code == 1 && explained.stdout.contains("see `ksr whois`"), "{explained:?}");
    assert!(launch(&world).args(&["explain", "pod/web"]).run().await.stdout.contains("addresses/fd00::1"));
    assert_eq!(launch(&world).args(&["diff"]).run().await.code, 0);
}

async fn wait_for(view: &mut View, expected: &str) {
    let answer = |state: &State| match state.addresses().lookup([10, 1, 0, 1].into(), SystemTime::now()) {
        Lookup::Owner(owner) => owner.to_string(),
        other => format!("{other:?}"),
    };
    batches_until(view, |state, _| state.is_some_and(|state| answer(state) == expected)).await;
}

#[tokio::test]
async fn a_view_names_the_previous_owner_and_does_not_guess_across_an_outage() {
    let mut world = World::start(KSR).await;
    let _ksr = launch(&world).ready().await;
    let mut view = Client::new([world.etcd.endpoint()]).unwrap().view().addresses().start().unwrap();
    let now = || humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let first = world.kube.create(&running("first", &["10.1.0.1"], EARLY)).await;
    wait_for(&mut view, "pod/default/first").await;
    let earlier = view.state().unwrap().current_until().unwrap() - Duration::from_secs(2);
    world.kube.delete(&first).await;
    let second = world.kube.create(&running("second", &["10.1.0.1"], &now())).await;
    wait_for(&mut view, "pod/default/second").await;

    world.etcd.stop();
    wait_for(&mut view, "Unknown").await;
    let in_outage = SystemTime::now();
    world.kube.delete(&second).await;
    world.kube.create(&running("third", &["10.1.0.1"], &now())).await;
    world.etcd.start().await;
    wait_for(&mut view, "pod/default/third").await;
    let lookup = |time| format!("{:?}", view.state().unwrap().addresses().lookup([10, 1, 0, 1].into(), time));
    assert_eq!([lookup(earlier), lookup(in_outage)], ["Owner(pod/default/first)", "Unknown"]);
}

#[tokio::test]
async fn the_first_changes_after_a_slow_read_are_not_dated_at_their_arrival() {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    let key = format!("{V1}addresses/10.1.0.1");
    store.put(&key, r#"{"kind": "KIND_POD", "name": "gone"}"#).await;
    store.put(&format!("{V1}status/addresses/complete"), "").await;
    // With no heartbeats to wait for, the first state is always current.
    let lease = PutOptions::new().with_lease(store.0.lease_client().grant(600, None).await.unwrap().id());
    store.0.kv_client().put(format!("{V1}status/addresses/live"), "", Some(lease)).await.unwrap();
    // The poll, the read and the start of the watch then take more than a second.
    let distance = Distance::to(etcd.port, Duration::from_millis(400)).await;
    let mut view = Client::new([&distance.endpoint]).unwrap().view().addresses().start().unwrap();
    wait_for(&mut view, "pod/gone").await;
    let delivered = SystemTime::now();
    store.delete(&key).await;
    wait_for(&mut view, "Nobody").await;
    assert_eq!(view.state().unwrap().addresses().lookup([10, 1, 0, 1].into(), delivered), Lookup::Unknown);
}

#[tokio::test]
async fn whois_takes_a_value_that_it_cannot_decode_for_contested() {
    let world = World::start(KSR).await;
    world.store.put(&format!("{V1}status/addresses/complete"), "").await;
    for (last, value) in [(1, r#"{"kind": "KIND_POD", "name": "web"}"#), (2, "{bad"), (3, "")] {
        world.store.put(&format!("{V1}addresses/10.1.0.{last}"), value).await;
    }
    let answer = launch(&world).args(&["whois", "10.1.0.1", "10.1.0.2", "10.1.0.3"]).run().await;
    assert!(answer.code == 1 && answer.stdout.contains("web"), "{answer:?}");
    assert_eq!([answer.stdout.matches("contested").count(), answer.stderr.matches("be decoded").count()], [2, 2]);
}

/// No ksr runs, since it would delete these keys. So the view's state is never current.
#[tokio::test]
async fn after_a_first_read_that_breaks_off_the_first_state_and_the_file_equal_the_store() {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    let address = |number: u32| IpAddr::from(Ipv4Addr::from_bits(0x0a01_0000 + number));
    let key = |number| format!("{V1}addresses/{}", address(number));
    let value = |name: &str| json!({"kind": "KIND_POD", "name": name, "labels": {"a": "x".repeat(1000)}}).to_string();
    for number in 0..1000 {
        store.put(&key(number), value("old")).await;
    }
    for number in [1, 2] {
        store.put(&key(number), "{undecodable").await;
    }
    store.put(&format!("{V1}nodes/n1"), json!({"metadata": {"name": "n1"}}).to_string()).await;
    for folder in ["addresses", "nodes"] {
        store.put(&format!("{V1}status/{folder}/complete"), "").await;
    }
    let relay = Relay::to(etcd.port).await;
    let two_pages = 700_000;
    relay.stall_each_after(Some(two_pages));
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("state");
    let start = |endpoint, file: &Path| {
        Client::new([endpoint]).unwrap().view().addresses().all::<Node>().state_file(file).start().unwrap()
    };
    let mut view = start(relay.endpoint(), &file);
    let break_off = async {
        eventually("the read stalls", async || relay.reply_bytes() > two_pages).await;
        store.delete(&key(0)).await;
        store.put(&key(1), value("new")).await;
        relay.repair();
        relay.reset();
    };
    let (batch, ()) = tokio::join!(first_state(&mut view), break_off);

    let check = |view: &View, batch: &Batch| {
        let answers = [0, 1, 2, 3, 999].map(|number| view.state().unwrap().addresses().get(address(number)));
        assert_eq!(format!("{answers:?}"), "[Nobody, Owner(pod/new), Contested, Owner(pod/old), Owner(pod/old)]");
        assert!(batch.changed_addresses().eq((1..1000).map(address)));
        assert_eq!(Vec::from_iter(batch.undecodable().iter().map(|value| value.key.clone())), [key(2)]);
        assert!(matches!(batch.changes::<Node>(), [change] if change.old.is_none()));
    };
    check(&view, &batch);
    assert_eq!(view.full_reads(), 2);
    eventually("it is saved", async || file.exists()).await;
    let copy = folder.path().join("copy");
    std::fs::copy(&file, &copy).unwrap();
    let mut restored = start(format!("127.0.0.1:{}", free_port()), &copy);
    let batch = first_state(&mut restored).await;
    check(&restored, &batch);
}

/// Each batch before the first state must bring only a reason for staleness.
async fn first_state(view: &mut View) -> Batch {
    let mut batches = batches_until(view, |state, _| state.is_some()).await;
    let first = batches.pop().unwrap();
    assert!(first.is_first_state(), "{first:?}");
    for batch in batches {
        assert!(batch.staleness().is_some() && batch.undecodable().is_empty(), "{batch:?}");
        assert!(batch.changed_addresses().next().is_none(), "{batch:?}");
    }
    first
}

#[tokio::test]
async fn whois_names_addresses_in_a_pipe_as_each_line_comes() {
    let world = World::start(KSR).await;
    let _ksr = launch(&world).ready().await;
    let mut filter = launch(&world).args(&["whois"]);
    let mut child = filter.command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
    world.kube.create(&running("web", &["10.1.0.1"], EARLY)).await;
    let exchange = async || {
        let mut line = Vec::new();
        input.write_all(b"\xff IP 10.1.0.1.80 > 10.9.9.9.53: x\r\n").unwrap();
        output.read_until(b'\n', &mut line).unwrap();
        line
    };
    eventually_eq("the pod is named", exchange, b"\xff IP 10.1.0.1.80[pod/default/web] > 10.9.9.9.53: x\r\n").await;
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[tokio::test]
async fn reach_knows_services_and_nodes_from_the_index_alone() {
    let world = World::start(KSR).await;
    add_node(&world).await;
    for object in [
        running("web", &["10.1.0.1"], EARLY),
        running("db", &["10.1.0.2"], EARLY),
        harness::objects::policy("default", "closed"),
    ] {
        world.kube.create(&object).await;
    }
    let both = || world.ksr().args(&["--schema=v1", "--resources=firewall,addresses"]);
    let _ksr = both().ready().await;
    world.store.wait_for(&format!("{V1}status/addresses/live")).await;
    let no_cluster = world.api.kubeconfig_for(json!({"token": "none"}), free_port());
    for (ends, code, says) in [
        (["default/web", "10.96.0.1"], 2, "the service default/kubernetes"),
        (["192.0.2.1", "default/web"], 0, "its own node"),
        (["10.1.0.1", "10.1.0.2"], 1, "default/db"),
    ] {
        let ran = both().env("KSR_KUBECONFIG", &no_cluster).args(&["reach"]).args(&ends).run().await;
        let text = format!("{}{}", ran.stdout, ran.stderr);
        assert!(ran.code == code && text.contains(says) && !text.contains("cannot tell whether"), "{ran:?}");
    }

    let external = Vec::from_iter((1..=70).map(|number| format!("198.51.100.{number}")));
    world.kube.create(&with(service("default", "many"), json!({"spec": {"externalIPs": external}}))).await;
    let ran = both().args(&["reach", "default/web", "198.51.100.70", "80"]).run().await;
    assert!(ran.code == 2 && ran.stderr.contains("the service default/many"), "{ran:?}");
}
