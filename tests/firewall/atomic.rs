//! A change never opens a flow that is denied before and after it, however many keys it takes.

use std::net::IpAddr;

use harness::objects::{namespace, pod, policy, with};
use harness::{V1, World};
use ksr::client::{Client, Direction, Firewall, View};
use ksr::v1::Protocol;
use serde_json::{Value, json};

use crate::support::*;

const PODS: u8 = 60;

fn address(number: u8) -> IpAddr {
    [10, 5, 0, number].into()
}

fn name(number: u8) -> String {
    format!("big/p{number}")
}

fn default_deny(direction: &str) -> Value {
    with(policy("big", "deny"), json!({"spec": {"policyTypes": [direction]}}))
}

/// All pods are on one node, so that one view shows both ends of each flow.
async fn add_pods(world: &World) {
    world.kube.create(&namespace("big")).await;
    for number in 0..PODS {
        world.kube.create(&running(&name(number), "n1", &[&address(number).to_string()], 80)).await;
    }
}

fn view_of_n1(world: &World) -> View {
    Client::new([world.etcd.endpoint()]).unwrap().view().firewall("n1").start().unwrap()
}

fn allows(firewall: &Firewall, pod: u8, direction: Direction, peer: u8) -> bool {
    firewall.allows(&name(pod), direction, address(peer), Protocol::Tcp, 80)
}

/// Returns how many pods may open connections, and how many take them.
fn open_ends(firewall: &Firewall) -> [usize; 2] {
    [Direction::Egress, Direction::Ingress]
        .map(|direction| (0..PODS).filter(|pod| allows(firewall, *pod, direction, PODS)).count())
}

#[tokio::test]
async fn a_large_change_is_shown_whole_through_a_backlog_and_a_crash() {
    let world = World::start(KSR).await;
    add_pods(&world).await;
    world.kube.create(&default_deny("Egress")).await;
    let start = || firewall(&world).config("etcd: {lease: 2s, writes-per-second: 40}").spawn();
    let ksr = start();
    let mut view = view_of_n1(&world);
    let [only_in, only_out] = [[0, PODS.into()], [PODS.into(), 0]];
    let is_whole = |firewall: &Firewall| [only_in, only_out].contains(&open_ends(firewall));
    follow(&mut view, is_whole, |firewall| open_ends(firewall) == only_in).await;
    world.kube.patch(&policy("big", "deny"), default_deny("Ingress")).await;
    follow(&mut view, is_whole, |firewall| open_ends(firewall) == only_out).await;

    let marker = format!("{V1}status/firewall/updating");
    let first_pod = format!("{V1}firewall/nodes/n1/big/p0");
    let version = async || world.store.get(&first_pod).await.unwrap().version();
    let before = version().await;
    world.kube.patch(&policy("big", "deny"), default_deny("Egress")).await;
    harness::eventually("a part is written", async || version().await > before).await;
    drop(ksr);
    let shown = run(&world, "get firewall", 0).await.stderr;
    assert_eq!(shown.contains("in the middle of a large change"), world.store.get(&marker).await.is_some());
    let mut newcomer = view_of_n1(&world);
    let _ksr = start();
    let reaches_the_end = async |view| follow(view, is_whole, |firewall| open_ends(firewall) == only_in).await;
    tokio::join!(reaches_the_end(&mut view), reaches_the_end(&mut newcomer));

    // A change that fits into one transaction needs no marker, which would wake every node.
    let markers = world.store.history(&marker).await.len();
    world.kube.delete(&pod("big", "p0")).await;
    follow(&mut view, |_| true, |firewall| firewall.pod("big/p0").is_none()).await;
    assert_eq!(world.store.history(&marker).await.len(), markers);
}

#[tokio::test]
async fn a_pod_that_is_relabelled_during_a_restart_gains_and_loses_access_at_once() {
    let world = World::start(KSR).await;
    world.kube.create(&namespace("big")).await;
    let from_p1 = json!({"podSelector": app("p0"), "ingress": [{"from": [{"podSelector": app("p1")}]}]});
    for object in [
        running("big/p0", "n1", &["10.5.0.0"], 80),
        running("big/p1", "n1", &["10.5.0.1"], 80),
        with(policy("big", "db"), json!({"spec": from_p1})),
        with(default_deny("Egress"), json!({"spec": {"podSelector": app("p1")}})),
    ] {
        world.kube.create(&object).await;
    }
    let start = || firewall(&world).config("etcd: {writes-per-second: 2}").spawn();
    let mut ksr = start();
    let mut view = view_of_n1(&world);
    let ends =
        |firewall: &Firewall| [allows(firewall, 1, Direction::Egress, 0), allows(firewall, 0, Direction::Ingress, 1)];
    let is_closed = |firewall: &Firewall| ends(firewall) != [true, true];
    follow(&mut view, is_closed, |firewall| ends(firewall) == [false, true]).await;
    ksr.terminate().await;
    world.kube.label(&pod("big", "p1"), "app", "other").await;
    let _ksr = start();
    follow(&mut view, is_closed, |firewall| ends(firewall) == [true, false]).await;
}

#[tokio::test]
async fn a_revocation_does_not_wait_for_another_namespaces_large_sets() {
    let world = shop().await;
    add_pods(&world).await;
    let _ksr = firewall(&world).config("etcd: {writes-per-second: 40}").ready().await;
    let mut view = view_of_n1(&world);
    let takes_web =
        |firewall: &Firewall| firewall.allows("shop/db", Direction::Ingress, [10, 2, 0, 1].into(), Protocol::Tcp, 5432);
    follow(&mut view, |_| true, takes_web).await;

    // These sets would take minutes to fill.
    let without = |number| json!({"podSelector": {"matchExpressions": [{"key": format!("k{number}"), "operator": "DoesNotExist"}]}});
    let peers = Vec::from_iter((0..200).map(without));
    world.kube.create(&with(policy("big", "wide"), json!({"spec": {"ingress": [{"from": peers}]}}))).await;
    world.store.wait_for(&format!("{V1}status/firewall/updating")).await;
    world.kube.label(&pod("shop", "web"), "app", "retired").await;
    let revoked = async {
        while takes_web(view.state().unwrap().firewall()) {
            view.next().await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(90), revoked).await.unwrap();
    assert!(world.store.count(&format!("{V1}firewall/sets/peers/")).await < 200 * usize::from(PODS));
}
