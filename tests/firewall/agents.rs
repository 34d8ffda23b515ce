//! Tests a node's view of the firewall.

use std::net::IpAddr;

use harness::etcd_client::{ConnectOptions, Permission};
use harness::objects::{namespace, pod, policy};
use harness::{GrpcProxy, V1, World};
use ksr::client::{Client, Direction, Firewall};
use ksr::v1::Protocol;
use serde_json::json;

use crate::support::*;

const WEB: [u8; 4] = [10, 2, 0, 1];
const CACHE: [u8; 4] = [10, 2, 0, 2];

fn db_takes(firewall: &Firewall, from: impl Into<IpAddr>, port: u16) -> bool {
    firewall.allows("shop/db", Direction::Ingress, from.into(), Protocol::Tcp, port)
}

async fn follows_the_sets_that_its_pods_name(world: &World, client: Client) {
    let mut view = client.view().firewall("n1").start().unwrap();
    let safe = |firewall: &Firewall| !db_takes(firewall, WEB, 22) && firewall.pod("shop/web").is_none();
    follow(&mut view, safe, |firewall| db_takes(firewall, WEB, 5432)).await;
    let firewall = view.state().unwrap().firewall();
    let rules = firewall.rules(firewall.pod("shop/db").unwrap(), Direction::Ingress);
    let short: Vec<_> = rules.iter().map(|rule| (rule.policy.as_deref(), rule.allows)).collect();
    assert_eq!(short, [(None, true), (Some("shop/db"), true), (None, false)]);
    let webs = rules[1].sets[0].clone();
    assert_eq!(firewall.members(&webs).map(|address| address.to_string()).collect::<Vec<_>>(), ["10.2.0.1", "fd00::2"]);

    world.kube.label(&pod("shop", "cache"), "app", "web").await;
    let batch = follow(&mut view, safe, |firewall| db_takes(firewall, CACHE, 5432)).await;
    let changes = batch.firewall_changes().unwrap();
    assert!(changes.pods.is_empty() && changes.sets.iter().eq([&webs]));

    // The policy replaces that set of peers with another set.
    let from_ops =
        json!([{"from": [{"namespaceSelector": {"matchLabels": {"team": "ops"}}}], "ports": [{"port": 5432}]}]);
    world.kube.patch(&db_policy(json!({})), json!({"spec": {"ingress": from_ops}})).await;
    follow(&mut view, safe, |firewall| !db_takes(firewall, WEB, 5432) && firewall.members(&webs).count() == 0).await;
    world.kube.label(&namespace("shop"), "team", "ops").await;
    follow(&mut view, safe, |firewall| db_takes(firewall, WEB, 5432)).await;
    world.kube.delete(&pod("shop", "db")).await;
    follow(&mut view, safe, |firewall| firewall.pods().count() == 0).await;
}

#[tokio::test]
async fn a_role_confines_an_agent_to_its_node_and_the_sets() {
    let mut world = shop().await;
    let mut admin = world.store.0.clone();
    for name in ["root", "agent"] {
        admin.user_add(name, "secret", None).await.unwrap();
        admin.role_add(name).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    for prefix in ["firewall/nodes/n1/", "firewall/sets/", "status/"] {
        admin.role_grant_permission("agent", Permission::read(format!("{V1}{prefix}")).with_prefix()).await.unwrap();
    }
    admin.auth_enable().await.unwrap();
    world.etcd.options = ConnectOptions::new().with_user("root", "secret");
    let _ksr = firewall(&world).config("etcd: {user: root, password: secret}").ready().await;
    let client = Client::new([world.etcd.endpoint()]).unwrap().with_user("agent", "secret");
    let denied = client.view().firewall("n2").start().unwrap().next().await;
    assert!(denied.staleness().unwrap().to_string().contains("firewall/sets/"));
    follows_the_sets_that_its_pods_name(&world, client).await;
}

#[tokio::test]
async fn the_sets_are_followed_behind_the_grpc_proxy_and_in_json() {
    let world = shop().await;
    let (_ksr, proxy) =
        tokio::join!(firewall(&world).args(&["--encoding", "json"]).ready(), GrpcProxy::to(&world.etcd));
    follows_the_sets_that_its_pods_name(&world, Client::new([proxy.endpoint()]).unwrap()).await;
}

#[tokio::test]
async fn a_pod_stays_closed_through_a_backlog_a_hand_over_and_a_wipe() {
    let mut world = shop().await;
    let slow = |world: &World| firewall(world).args(&["--etcd-writes-per-second", "5"]).spawn();
    let mut ksr = slow(&world);
    let mut view = Client::new([world.etcd.endpoint()]).unwrap().view().firewall("n1").start().unwrap();
    let safe = |firewall: &Firewall| {
        let is_open = |pod| firewall.allows(pod, Direction::Ingress, CACHE.into(), Protocol::Tcp, 22);
        !is_open("shop/db") && !is_open("shop/vault")
    };
    follow(&mut view, safe, |firewall| db_takes(firewall, WEB, 5432)).await;

    // The policy moves to another set, and selects the pod before and after.
    let selector =
        json!({"matchLabels": null, "matchExpressions": [{"key": "app", "operator": "In", "values": ["db", "vault"]}]});
    let spec = json!({"podSelector": selector, "ingress": [{"from": [{"podSelector": app("cache")}], "ports": [{"port": 5432}]}]});
    world.kube.patch(&policy("shop", "db"), json!({"spec": spec})).await;
    follow(&mut view, safe, |firewall| db_takes(firewall, CACHE, 5432) && !db_takes(firewall, WEB, 5432)).await;

    ksr.terminate().await;
    world.kube.create(&running("shop/vault", "n1", &["10.1.0.2"], 8200)).await;
    let _ksr = slow(&world);
    follow(&mut view, safe, |firewall| firewall.pod("shop/vault").is_some_and(|pod| !pod.ips.is_empty())).await;

    world.etcd.wipe();
    world.kube.label(&pod("shop", "web"), "app", "cache").await;
    world.etcd.start().await;
    let keeps_traffic = |firewall: &Firewall| safe(firewall) && db_takes(firewall, CACHE, 5432);
    follow(&mut view, keeps_traffic, |firewall| db_takes(firewall, WEB, 5432)).await;
}
