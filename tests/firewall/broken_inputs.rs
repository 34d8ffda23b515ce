//! While ksr may not watch one of the firewall's kinds, access is only ever taken away.

use harness::objects::{namespaced, pod, policy, with};
use harness::{Ksr, Relay, V1, World, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::support::*;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// This is a ksr whose role changes. It also reflects pods, whose keys show its progress.
struct Limited {
    world: World,
    relay: Relay,
    ksr: Ksr,
}

fn role(resources: &[&str]) -> Value {
    let rules = json!([{"apiGroups": ["*"], "resources": resources, "verbs": ["list", "watch"]}]);
    json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": "ksr"}, "rules": rules})
}

fn entry_key(name: &str) -> String {
    format!("{V1}firewall/nodes/n1/shop/{name}")
}

impl Limited {
    async fn start(resources: &[&str]) -> Self {
        Self::with_config(resources, "").await
    }

    async fn with_config(resources: &[&str], config: &str) -> Self {
        let world = shop().await;
        let binding = json!({
            "apiVersion": RBAC, "kind": "ClusterRoleBinding", "metadata": {"name": "ksr"},
            "subjects": [{"kind": "ServiceAccount", "namespace": "shop", "name": "ksr"}],
            "roleRef": {"kind": "ClusterRole", "name": "ksr"},
        });
        for object in [namespaced("v1", "ServiceAccount", "shop", "ksr", json!({})), role(resources), binding] {
            world.kube.create(&object).await;
        }
        let relay = Relay::to(world.api.port).await;
        let kubeconfig = world.api.kubeconfig_for(json!({"token": world.api.token("shop", "ksr").await}), relay.port);
        let launch = world.ksr().env("KSR_KUBECONFIG", kubeconfig).config(config);
        let ksr = launch.args(&["--schema", "v1", "--resources", "firewall,pods", "--encoding", "json"]).spawn();
        Self { world, relay, ksr }
    }

    async fn allow_all(&self) {
        self.world.kube.patch(&role(&[]), role(&["*"])).await;
        self.ksr.wait_for_state("v1/firewall", "synced").await;
    }

    async fn allow_only(&self, resources: &[&str]) {
        self.world.kube.patch(&role(&[]), role(resources)).await;
        eventually("a kind is forbidden", async || {
            let reflector = self.ksr.reflector("v1/firewall").await;
            // An open watch keeps working after its permission is removed.
            if reflector["state"] != "failed" {
                self.relay.reset();
            }
            reflector["reason"].to_string().contains("forbidden")
        })
        .await;
    }

    async fn assert_was_always_isolated(&self, name: &str) {
        let history = self.world.store.history(&entry_key(name)).await;
        let is_isolated = |entry: &Value| entry["pod"]["ingressDefault"] == "ACTION_DENY";
        assert!(!history.is_empty() && history.iter().flatten().all(is_isolated), "{history:?}");
    }
}

#[tokio::test]
async fn no_pod_is_written_before_the_policies_that_may_select_it() {
    let limited = Limited::start(&["pods", "namespaces"]).await;
    let Limited { world, ksr, .. } = &limited;
    ksr.wait_for_state("v1/pods", "synced").await;
    ksr.wait_for_state("v1/firewall", "failed").await;
    assert_eq!(world.store.count(&format!("{V1}firewall/")).await, 0);
    limited.allow_all().await;

    limited.allow_only(&["pods", "namespaces"]).await;
    world.kube.create(&with(policy("shop", "vault"), json!({"spec": {"podSelector": app("vault")}}))).await;
    world.kube.create(&running("shop/vault", "n1", &["10.1.0.2"], 8200)).await;
    world.store.wait_for(&format!("{V1}pods/shop/vault")).await;
    limited.allow_all().await;
    world.store.wait_for(&entry_key("vault")).await;
    limited.assert_was_always_isolated("vault").await;
}

#[tokio::test]
async fn a_pod_that_moves_between_isolated_labels_stays_closed() {
    let limited = Limited::start(&["*"]).await;
    let world = &limited.world;
    limited.allow_all().await;
    limited.allow_only(&["pods", "namespaces"]).await;
    let open_on_80 = json!({"podSelector": app("vault"), "ingress": [{"ports": [{"port": 80}]}]});
    world.kube.create(&with(policy("shop", "vault"), json!({"spec": open_on_80}))).await;
    world.kube.label(&pod("shop", "db"), "app", "vault").await;
    becomes_allowed(world, "shop/web shop/db", json!({})).await;
    assert!(run(world, "reach shop/web shop/db", 1).await.stdout.contains("closed until ksr has written its policies"));

    limited.allow_all().await;
    becomes_allowed(world, "shop/web shop/db", json!({"TCP": [[80, 80]]})).await;
    limited.assert_was_always_isolated("db").await;
}

#[tokio::test]
async fn a_policy_loses_a_peer_at_once_and_gains_one_when_the_input_is_back() {
    let limited = Limited::start(&["*"]).await;
    let world = &limited.world;
    let from = |ranges: [&str; 2]| {
        let peers = ranges.map(|range| json!({"ipBlock": {"cidr": range}}));
        json!({"spec": {"ingress": [{"from": peers, "ports": [{"port": 1}]}]}})
    };
    let stored_ranges = async || {
        let folder = format!("{V1}firewall/sets/policies/");
        let key = folder.clone() + &world.store.keys(&folder).await[0];
        world.store.json(&key).await["policy"]["ingress"][0]["peers"].to_string()
    };
    world.kube.patch(&policy("shop", "db"), from(["10.2.0.1/32", "10.2.0.2/32"])).await;
    limited.allow_all().await;
    becomes_allowed(world, "shop/cache shop/db", json!({"TCP": [[1, 1]]})).await;

    limited.allow_only(&["namespaces", "networkpolicies"]).await;
    world.kube.patch(&policy("shop", "db"), from(["10.2.0.1/32", "10.2.0.3/32"])).await;
    eventually_eq("only the common peer is left", stored_ranges, r#"[{"cidr":"10.2.0.1/32"}]"#).await;
    limited.allow_all().await;
    eventually_eq("the new peer is there", stored_ranges, r#"[{"cidr":"10.2.0.1/32"},{"cidr":"10.2.0.3/32"}]"#).await;
}

#[tokio::test]
async fn a_break_in_the_middle_of_a_large_change_holds_up_no_revocation() {
    let limited = Limited::with_config(&["*"], "etcd: {writes-per-second: 20}").await;
    let world = &limited.world;
    limited.allow_all().await;
    // These sets would take minutes to fill.
    let without = |number| json!({"podSelector": {"matchExpressions": [{"key": format!("k{number}"), "operator": "DoesNotExist"}]}});
    let ingress = json!([{"from": Vec::from_iter((0..2000).map(without))}]);
    world
        .kube
        .create(&with(policy("shop", "wide"), json!({"spec": {"podSelector": app("cache"), "ingress": ingress}})))
        .await;
    let marker = format!("{V1}status/firewall/updating");
    world.store.wait_for(&marker).await;
    limited.allow_only(&["pods", "namespaces"]).await;
    world.store.wait_until_gone(&marker).await;
    world.kube.label(&pod("shop", "web"), "app", "retired").await;
    becomes_allowed(world, "shop/web shop/db", json!({})).await;
}
