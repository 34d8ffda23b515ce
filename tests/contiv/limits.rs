//! Tests what the schema cannot represent, and keys that it cannot tell apart.

use harness::objects::{namespace, pod, policy, with};
use harness::{Tenant, eventually_eq};
use serde_json::json;

use crate::{KSR, SFC, key, key_in};

#[tokio::test]
async fn two_sfc_pods_share_a_key_by_a_fixed_rule_while_either_exists() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let ns = &tenant.namespace;
    let other = format!("b-namespace-{ns}");
    kube.create(&namespace(&other)).await;
    let chained = |namespace, name| with(pod(namespace, name), json!({"metadata": {"labels": {"sfc": "true"}}}));
    let winner = chained(&other, "a");
    let loser = chained(ns, "a-namespace-b");
    let shared = key(&format!("{SFC}a-namespace-b-namespace-{ns}"));
    let ksr = tenant.ksr().config(&format!("namespaces: {{include: [{ns}, {other}]}}")).ready().await;
    let conflicts = async |count: f64| {
        eventually_eq("clashes are counted", async || ksr.metric("ksr_key_conflicts").await, count).await;
    };

    // The winner is first by name too, so it wins even if both pods are created within one second.
    kube.create(&winner).await;
    store.wait_for_field(&shared, "/pod", "a").await;
    let created = store.get(&shared).await.unwrap().create_revision();
    kube.create(&loser).await;
    conflicts(1.0).await;

    kube.delete(&loser).await;
    conflicts(0.0).await;
    kube.create(&loser).await;
    conflicts(1.0).await;
    assert_eq!(store.json(&shared).await["pod"], "a");

    kube.delete(&winner).await;
    store.wait_for_field(&shared, "/pod", "a-namespace-b").await;
    assert_eq!(store.get(&shared).await.unwrap().create_revision(), created, "the key was gone for a while");
    kube.delete(&loser).await;
    store.wait_until_gone(&shared).await;
}

#[tokio::test]
async fn a_lossy_object_is_warned_about_once_and_counted_while_it_is_lossy() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let ns = &tenant.namespace;
    let ksr = tenant.ksr().ready().await;
    let lossy = async |reflector: &str, count: f64| {
        let series = format!("ksr_objects_lossy{{reflector=\"contiv/{reflector}\"}}");
        eventually_eq(&series, async || ksr.metric(&series).await, count).await;
    };
    let rule = |name, rule| with(policy(ns, name), json!({"spec": {"ingress": [rule]}}));
    let container = json!({"name": "app", "image": "app", "ports": [{"containerPort": 3868, "protocol": "SCTP"}]});
    let objects = [
        ("pod", with(pod(ns, "diameter"), json!({"spec": {"containers": [container]}})), "SCTP"),
        ("policy", rule("sctp", json!({"ports": [{"port": 1, "protocol": "SCTP"}]})), "SCTP"),
        ("policy", rule("range", json!({"ports": [{"port": 1, "endPort": 9}]})), "port range"),
        ("policy", rule("both", json!({"from": [{"podSelector": {}, "namespaceSelector": {}}]})), "both selectors"),
    ];
    kube.create(&rule("whole", json!({"ports": [{"port": 1}]}))).await;
    for (folder, object, _) in &objects {
        let key = key_in(&tenant, folder, object["metadata"]["name"].as_str().unwrap());
        kube.create(object).await;
        for round in ["first", "second"] {
            kube.label(object, "round", round).await;
            store.wait_for_field(&key, "/label/0/value", round).await;
        }
    }
    lossy("pods", 1.0).await;
    lossy("networkpolicies", 3.0).await;

    let log = ksr.log();
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("cannot say")).collect();
    assert_eq!(warnings.len(), objects.len(), "{log}");
    for (warning, (_, object, lost)) in warnings.iter().zip(&objects) {
        assert!(warning.contains(&harness::objects::id(object)) && warning.contains(lost), "{warning}");
    }

    kube.delete(&objects[0].1).await;
    kube.patch(&objects[1].1, json!({"spec": {"ingress": []}})).await;
    lossy("pods", 0.0).await;
    lossy("networkpolicies", 2.0).await;
}
