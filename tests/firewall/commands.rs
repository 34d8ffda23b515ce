//! Tests `ksr reach`, and the other commands on the firewall's keys.

use harness::objects::{pod, policy, with};
use harness::{Launch, V1, World, eventually};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn reach_names_the_ports_and_the_policies() {
    let world = shop().await;
    assert!(run(&world, "reach shop/web shop/db", 2).await.stderr.contains("firewall: true"));
    let _ksr = firewall(&world).ready().await;
    let expected = "Allowed: TCP 5432\n\
        Egress of shop/web (10.2.0.1, fd00::2): no policy isolates it\n\
        Ingress of shop/db (10.1.0.1, fd00::1): isolated by shop/db\n  NetworkPolicy shop/db, rule 0: allow TCP 5432\n";
    assert_eq!(run(&world, "reach shop/web shop/db", 0).await.stdout, expected);
    run(&world, "reach fd00::2 fd00::1 tcp/5432", 0).await;
    run(&world, "reach shop/db shop/db UDP", 0).await;
    run(&world, "reach shop/web shop/db UDP/5432", 1).await;
    let denied = run(&world, "reach shop/cache shop/db -o json", 1).await.json();
    assert_eq!((&denied["allowed"], &denied["to"]["isolated_by"]), (&json!({}), &json!(["shop/db"])));
    assert!(run(&world, "reach shop/wbe shop/db", 2).await.stderr.contains("has no pod shop/wbe"));
    assert!(run(&world, "reach shop/cache 2001:db8::1", 1).await.stderr.contains("no address family in common"));
    for bad in ["reach web shop/db", "reach 10.0.0.0/8 shop/db", "reach shop/web shop/db ICMP"] {
        assert!(run(&world, bad, 2).await.stderr.contains("write "));
    }

    let same =
        with(db_policy(json!({"ingress": [{"ports": [{"port": 5432}]}]})), json!({"metadata": {"name": "same"}}));
    world.kube.create(&same).await;
    becomes_allowed(&world, "shop/cache shop/db", json!({"TCP": [[5432, 5432]]})).await;
    let allowed_by = run(&world, "reach shop/web shop/db -o json", 0).await.json()["to"]["allowed_by"].clone();
    assert_eq!(allowed_by, json!({"shop/db": {"TCP": [[5432, 5432]]}, "shop/same": {"TCP": [[5432, 5432]]}}));
    world.kube.delete(&same).await;

    // This egress rule has an IP block that contains pods, and a named port that each destination maps to its own
    // number.
    let block = json!({"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.9.0.0/16"]}});
    let ports = json!([{"port": "main"}, {"protocol": "SCTP", "port": 100, "endPort": 200}]);
    let spec =
        json!({"podSelector": app("web"), "policyTypes": ["Egress"], "egress": [{"to": [block], "ports": ports}]});
    world.kube.create(&with(policy("shop", "web"), json!({"spec": spec}))).await;
    becomes_allowed(&world, "shop/web shop/cache", json!({"TCP": [[6379, 6379]], "SCTP": [[100, 200]]})).await;
    becomes_allowed(&world, "shop/web shop/db", json!({"TCP": [[5432, 5432]]})).await;
    becomes_allowed(&world, "shop/web 10.8.0.1", json!({"SCTP": [[100, 200]]})).await;
    becomes_allowed(&world, "shop/web 10.9.0.1", json!({})).await;

    // Another pod reports the web pod's address, and then finishes.
    let other = world.kube.create(&running("shop/other", "n2", &["10.2.0.1"], 80)).await;
    becomes_allowed(&world, "10.2.0.1 shop/db", json!({})).await;
    world.kube.set_status(&other, json!({"phase": "Succeeded"})).await;
    becomes_allowed(&world, "10.2.0.1 shop/db", json!({"TCP": [[5432, 5432]]})).await;
}

#[tokio::test]
async fn the_other_commands_know_it() {
    let world = shop().await;
    world.kube.create(&with(pod("shop", "agent"), json!({"spec": {"nodeName": "n1", "hostNetwork": true}}))).await;
    assert!(run(&world, "diff", 1).await.stdout.contains("firewall/nodes/n1/shop/db"));
    run(&world, "check", 0).await;
    let mut ksr = firewall(&world).ready().await;
    assert_eq!(ksr.metric("ksr_writes_total{operation=\"add\",reflector=\"v1/firewall\"}").await, 5.0);
    run(&world, "diff firewall", 0).await;

    let on_node = run(&world, "get firewall --node n1", 0).await.stdout;
    assert!(on_node.lines().count() == 2 && on_node.contains("nodes/n1/shop/db") && on_node.contains("DENY"));
    run(&world, "get netpol", 2).await;
    let keys = async |line| run(&world, line, 0).await.json()["reflectors"].as_array().unwrap()[0]["keys"].clone();
    let of_web = keys("explain pod web -n shop -o json").await;
    assert!(of_web[0]["key"] == format!("{V1}firewall/nodes/n2/shop/web") && of_web[1]["state"] == "stored");
    assert!(keys("explain netpol db -n shop -o json").await[0]["key"].as_str().unwrap().contains("/sets/policies/"));
    assert!(run(&world, "explain firewall agent -n shop", 1).await.stdout.contains("host network"));

    let file = json!({"kind": "List", "apiVersion": "v1", "items": [running("shop/db", "n1", &["10.1.0.1"], 1), db_policy(json!({}))]});
    let preview =
        Launch::new(KSR).args(&ONLY_FIREWALL).file("app.json", file.to_string()).args(&["preview", "-f", "app.json"]);
    assert!(preview.run().await.stdout.contains("\"ingressDefault\":\"ACTION_DENY\""));

    ksr.terminate().await;
    run(&world, "purge v1/firewall --yes", 0).await;
    assert!(world.store.keys(V1).await.iter().all(|key| !key.contains("firewall")));
}

#[tokio::test]
async fn a_selection_that_would_hide_an_object_is_refused() {
    for (config, named) in [
        ("namespaces: {include: [shop]}", "namespaces.include"),
        ("namespaces: {exclude: [shop]}", "namespaces.exclude"),
        ("resources: {pods: {field-selector: spec.nodeName=n1}}", "resources.pods"),
        ("resources: {namespaces: {label-selector: a}}", "resources.namespaces"),
        ("resources: {networkpolicies: {label-selector: a}}", "resources.networkpolicies"),
        ("resources: {firewall: {label-selector: a}}", "resources.firewall"),
    ] {
        let ran = Launch::new(KSR).config(config).args(&ONLY_FIREWALL).run().await;
        assert!(ran.code == 2 && ran.stderr.contains(named), "{ran:?}");
    }
}

#[tokio::test]
async fn a_policy_that_etcd_finds_too_large_loses_its_old_rules_until_etcd_takes_it() {
    let mut world = shop().await;
    let restart_etcd = async |world: &mut World, limit: usize| {
        world.etcd.stop();
        world.etcd.flags = vec![format!("--max-request-bytes={limit}")];
        world.etcd.start().await;
    };
    restart_etcd(&mut world, 10_000).await;
    let ksr = firewall(&world).ready().await;
    becomes_allowed(&world, "shop/web shop/db", json!({"TCP": [[5432, 5432]]})).await;
    let blocks: Vec<_> = (0..1000)
        .map(|number| json!({"ipBlock": {"cidr": format!("10.{}.{}.0/24", 2 + number / 256, number % 256)}}))
        .collect();
    world
        .kube
        .patch(&policy("shop", "db"), json!({"spec": {"ingress": [{"from": blocks, "ports": [{"port": 1}]}]}}))
        .await;
    becomes_allowed(&world, "shop/web shop/db", json!({})).await;
    eventually("it is reported", async || ksr.reflector("v1/firewall").await["not_stored"] == 1).await;
    restart_etcd(&mut world, 1_000_000).await;
    eventually("it is stored", async || {
        ksr.reflector("v1/firewall").await["state"] == "synced" && ksr.reflector("v1/firewall").await["not_stored"] == 0
    })
    .await;
    becomes_allowed(&world, "shop/web shop/db", json!({"TCP": [[1, 1]]})).await;
}

#[tokio::test]
async fn a_policy_that_is_not_understood_still_isolates() {
    let world = shop().await;
    let selector = json!({"matchLabels": {"app": "cache"}, "matchExpressions": [{"key": "zone", "operator": "Near"}]});
    let spec = json!({"podSelector": selector, "policyTypes": ["Ingress"], "ingress": [{}]});
    world.api.store_unvalidated("networkpolicies", &with(policy("shop", "odd"), json!({"spec": spec}))).await;
    let ksr = firewall(&world).ready().await;
    becomes_allowed(&world, "shop/web shop/cache", json!({})).await;
    run(&world, "reach shop/cache shop/web", 0).await;
    eventually("it is reported", async || ksr.reflector("v1/firewall").await["problems"][0]["object"] == "shop/odd")
        .await;
}
