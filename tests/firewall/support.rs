//! Provides a small application with policies.

use std::time::Duration;

use harness::objects::{namespace, pod, policy, with};
use harness::{Launch, Ran, World};
use ksr::client::{Batch, Firewall, View};
use serde_json::{Value, json};

pub const KSR: &str = env!("CARGO_BIN_EXE_ksr");
pub const ONLY_FIREWALL: [&str; 4] = ["--schema", "v1", "--resources", "firewall"];

pub fn firewall(world: &World) -> Launch {
    world.ksr().args(&ONLY_FIREWALL)
}

/// Returns a running pod whose `app` label is its name, with a port named `main`.
pub fn running(id: &str, node: &str, addresses: &[&str], port: u16) -> Value {
    let (namespace, name) = id.split_once('/').unwrap();
    let container = json!({"name": "app", "image": "app", "ports": [{"name": "main", "containerPort": port}]});
    let ips: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    let more = json!({
        "metadata": {"labels": {"app": name}}, "spec": {"nodeName": node, "containers": [container]},
        "status": {"phase": "Running", "podIP": addresses[0], "podIPs": ips},
    });
    with(pod(namespace, name), more)
}

pub fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

pub fn db_policy(spec: Value) -> Value {
    with(policy("shop", "db"), json!({"spec": with(json!({"podSelector": app("db")}), spec)}))
}

/// `shop/db` on n1 admits `shop/web` on n2 to its port `main`, and admits nothing from `shop/cache`.
pub async fn shop() -> World {
    let world = World::start(KSR).await;
    for object in [
        namespace("shop"),
        running("shop/db", "n1", &["10.1.0.1", "fd00::1"], 5432),
        running("shop/web", "n2", &["10.2.0.1", "fd00::2"], 8080),
        running("shop/cache", "n2", &["10.2.0.2"], 6379),
        db_policy(json!({"ingress": [{"from": [{"podSelector": app("web")}], "ports": [{"port": "main"}]}]})),
    ] {
        world.kube.create(&object).await;
    }
    world
}

pub async fn run(world: &World, line: &str, code: i32) -> Ran {
    let ran = firewall(world).args(&line.split(' ').collect::<Vec<_>>()).run().await;
    println!("$ ksr {line}\n{}{}", ran.stdout, ran.stderr);
    assert_eq!(ran.code, code, "the exit code of `ksr {line}`");
    ran
}

pub async fn becomes_allowed(world: &World, ends: &str, expected: Value) {
    let args: Vec<_> = ["reach", "-o", "json"].into_iter().chain(ends.split(' ')).collect();
    let allowed = async || {
        let output = firewall(world).args(&args).run().await.stdout;
        serde_json::from_str::<Value>(&output).unwrap_or_default()["allowed"].clone()
    };
    harness::eventually_eq(&format!("`reach {ends}` is right"), allowed, expected).await;
}

/// Waits until the view is current and `done` holds, and returns the last batch. Every state on the way must be `safe`.
pub async fn follow(view: &mut View, safe: impl Fn(&Firewall) -> bool, done: impl Fn(&Firewall) -> bool) -> Batch {
    loop {
        let batch = tokio::time::timeout(Duration::from_secs(90), view.next()).await;
        let batch = batch.unwrap_or_else(|_| panic!("gave up waiting, at {:?}", view.state()));
        let Some(state) = view.state() else { continue };
        assert!(safe(state.firewall()), "{state:?}");
        if state.staleness().is_none() && done(state.firewall()) {
            return batch;
        }
    }
}
