//! Tests ClusterNetworkPolicy from the API server to `ksr reach`.

use harness::objects::{cluster_policy, node, policy_definition, with};
use harness::{Launch, V1, World, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::support::*;

const KIND: &str = "ClusterNetworkPolicy";

fn with_setting(world: &World) -> Launch {
    firewall(world).config("firewall: {cluster-policies: true}")
}

fn pods(name: &str) -> Value {
    json!({"pods": {"namespaceSelector": {}, "podSelector": app(name)}})
}

fn for_all(name: &str, tier: &str, rules: Value) -> Value {
    cluster_policy(name, with(json!({"tier": tier, "priority": 5, "subject": {"namespaces": {}}}), rules))
}

fn deny_web() -> Value {
    for_all("guard", "Admin", json!({"ingress": [{"name": "no-web", "action": "Deny", "from": [pods("web")]}]}))
}

#[tokio::test]
async fn the_crd_can_come_and_go_and_change_its_version() {
    let world = shop().await;
    let open = json!({"TCP": [[5432, 5432]]});
    let mut ksr = with_setting(&world).ready().await;
    becomes_allowed(&world, "shop/web shop/db", open.clone()).await;

    let old = policy_definition(KIND, &["v1alpha2"]);
    world.kube.define(&old).await;
    world.kube.create(&deny_web()).await;
    becomes_allowed(&world, "shop/web shop/db", json!({})).await;
    let key = world.store.keys(&format!("{V1}firewall/sets/policies/admin-")).await.remove(0);
    let key = format!("{V1}firewall/sets/policies/admin-{key}");

    let mut new = policy_definition(KIND, &["v1beta1", "v1alpha2"]);
    new["spec"]["versions"][1]["served"] = false.into();
    world.kube.patch(&old, new).await;
    let rule = json!({"action": "Deny", "from": [pods("db")]});
    let later = with(
        for_all("later", "Admin", json!({"ingress": [rule]})),
        json!({"apiVersion": "policy.networking.k8s.io/v1beta1"}),
    );
    let path = harness::objects::collection_path(&later);
    eventually("the new version is served", async || {
        world.kube.send(harness::reqwest::Method::POST, &path, Some(&later)).await.is_ok()
    })
    .await;
    becomes_allowed(&world, "shop/db shop/cache", json!({})).await;
    assert_eq!(world.store.get(&key).await.unwrap().version(), 1, "the denial was gone for a while");

    world.kube.delete(&old).await;
    becomes_allowed(&world, "shop/web shop/db", open).await;
    ksr.terminate().await;
    let _ksr = with_setting(&world).ready().await;
    world.kube.delete(&db_policy(json!({}))).await;
    becomes_allowed(&world, "shop/web shop/db TCP/22", json!({"TCP": [[22, 22]]})).await;
}

#[tokio::test]
async fn reach_names_the_tier_the_policy_and_the_rule() {
    let world = shop().await;
    world.kube.define(&policy_definition(KIND, &["v1alpha2"])).await;
    let _ksr = with_setting(&world).ready().await;
    let ssh = json!([{"tcp": {"destinationPort": {"number": 22}}}]);
    let admin = json!({
        "ingress": [
            {"name": "own", "action": "Pass", "from": [pods("web")], "protocols": [{"destinationNamedPort": "main"}]},
            {"action": "Deny", "from": [pods("web")]},
        ],
        "egress": [{"action": "Deny", "to": [{"nodes": {}}], "protocols": ssh}],
    });
    let baseline = json!({"ingress": [{"action": "Accept", "from": [pods("cache")]}, {"action": "Deny", "from": [{"namespaces": {}}]}]});
    for object in [
        with(node("n2"), json!({"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.2"}]}})),
        for_all("rails", "Admin", admin),
        for_all("floor", "Baseline", baseline),
    ] {
        world.kube.create(&object).await;
    }
    eventually("etcd equals the cluster", async || with_setting(&world).args(&["diff"]).run().await.code == 0).await;

    let expected = "Allowed: TCP 5432\n\
        Egress of shop/web (10.2.0.1, fd00::2): no policy isolates it\n\
        Ingress of shop/db (10.1.0.1, fd00::1): isolated by shop/db\n  \
        Admin policy rails, rule 0 \"own\": pass TCP 5432\n  \
        NetworkPolicy shop/db, rule 0: allow TCP 5432\n";
    assert_eq!(run(&world, "reach shop/web shop/db 5432", 0).await.stdout, expected);
    let wrong_port = "Admin policy rails, rule 1: deny TCP 80\n  the port is wrong: this peer may use TCP 5432\n";
    assert!(run(&world, "reach shop/web shop/db 80", 1).await.stdout.ends_with(wrong_port));
    // The Baseline's Accept does not open a pod that a NetworkPolicy isolates.
    let denied = run(&world, "reach shop/cache shop/db 5432 -o json", 1).await.json();
    let denial = json!({"wrong": "peer", "allowed_ports": {}, "allowed_peers": {"shop/web": {"TCP": [[5432, 5432]]}}});
    assert_eq!((&denied["to"]["denial"], &denied["to"]["rules"][0]["tier"]), (&denial, &json!("Default")));
    let decided = &run(&world, "reach shop/db shop/cache 80 -o json", 1).await.json()["to"]["rules"];
    let rule = json!({"tier": "Baseline", "policy": "floor", "index": 1, "name": "", "action": "deny", "ports": {"TCP": [[80, 80]]}});
    assert_eq!(*decided, json!([rule]));
    run(&world, "reach shop/cache 192.0.2.2 22", 1).await;
    run(&world, "reach shop/cache 192.0.2.3 22", 0).await;
    let explained = with_setting(&world).args(&["explain", "clusternetworkpolicy", "rails"]).run().await;
    assert!(explained.stdout.contains("stored") && explained.stdout.contains("/rails"), "{explained:?}");
}

#[tokio::test]
async fn what_ksr_cannot_use_fails_closed_and_is_reported() {
    let world = shop().await;
    world.kube.define(&policy_definition(KIND, &["v1alpha2"])).await;
    let ksr = with_setting(&world).ready().await;
    let by_name =
        |action| json!({"egress": [{"action": action, "to": [{"domainNames": ["example.com"]}, pods("db")]}]});
    let deny_db = json!({"priority": 6, "egress": [{"action": "Deny", "to": [pods("db")]}]});
    world.kube.create(&for_all("names", "Admin", by_name("Accept"))).await;
    world.kube.create(&for_all("no-db", "Admin", deny_db)).await;
    becomes_allowed(&world, "shop/web shop/db", json!({})).await;
    run(&world, "reach shop/web shop/cache", 0).await;
    let reason = "spec.egress[0].to[0]: ksr does not support domainNames; the rule or policy fails closed";
    eventually_eq(
        "it is reported",
        async || ksr.reflector("v1/firewall").await["problems"][0]["reason"].clone(),
        json!(reason),
    )
    .await;
    world.kube.patch(&cluster_policy("names", json!({})), json!({"spec": by_name("Pass")})).await;
    becomes_allowed(&world, "shop/web shop/cache", json!({})).await;
}

#[tokio::test]
async fn check_warns_of_policies_that_are_ignored() {
    let world = shop().await;
    let warnings = async |launch: Launch| {
        let ran = launch.args(&["check", "-o", "json"]).run().await;
        assert_eq!(ran.code, 0, "{ran:?}");
        let checks = ran.json()["checks"].as_array().unwrap().clone();
        let warnings = checks.iter().filter(|check| check["result"] == "warning" && check["check"] != "compaction");
        Vec::from_iter(warnings.map(|check| check["check"].as_str().unwrap().split('.').next().unwrap().to_owned()))
    };
    world.kube.define(&policy_definition(KIND, &["v1alpha2"])).await;
    world.kube.define(&policy_definition("AdminNetworkPolicy", &["v1alpha1"])).await;
    assert_eq!(warnings(firewall(&world)).await, [""; 0]);
    world.kube.create(&deny_web()).await;
    let old = json!({"apiVersion": "policy.networking.k8s.io/v1alpha1", "kind": "AdminNetworkPolicy"});
    world.kube.create(&with(deny_web(), old)).await;
    eventually_eq(
        "both are named",
        async || warnings(firewall(&world)).await,
        ["adminnetworkpolicies", "clusternetworkpolicies"],
    )
    .await;
    assert_eq!(warnings(with_setting(&world)).await, ["adminnetworkpolicies"]);
}
