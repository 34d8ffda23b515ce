//! The chart grants exactly what ksr itself asks for when it has no permissions.

use std::collections::BTreeSet;

use harness::World;
use harness::objects::namespaced;
use serde_json::{Value, json};

use crate::KSR;
use crate::chart::{NAME, find, items, render, text};

fn grants(objects: &[Value]) -> BTreeSet<String> {
    let mut grants = BTreeSet::new();
    for role in objects {
        for rule in items(&role["rules"]) {
            let place = &role["metadata"]["namespace"];
            let groups = &rule["apiGroups"];
            let verbs = &rule["verbs"];
            let grant = |resource| format!("{} in {place}: {verbs} {groups} {resource}", role["kind"]);
            grants.extend(items(&rule["resources"]).map(grant));
        }
    }
    grants
}

#[tokio::test]
async fn the_rules_are_those_that_ksr_needs() {
    let world = World::start(KSR).await;
    world.kube.create(&namespaced("v1", "ServiceAccount", "default", "powerless", json!({}))).await;
    let token = world.api.token("default", "powerless").await;
    let kubeconfig = world.api.kubeconfig_for(json!({"token": token}), world.api.port);

    let listed = json!({"include": ["shop", "123"]});
    let custom = json!([
        {"name": "a", "prefix": "/a/", "resource": "configmaps"},
        {"name": "b", "prefix": "/b/", "resource": "ingresses.networking.k8s.io", "namespaces": {"include": ["edge"]}},
        {"name": "c", "prefix": "/c/", "resource": "deployments.apps", "namespaces": {}},
        {"name": "dns", "prefix": "/skydns/", "resource": "endpointslices.discovery.k8s.io", "dns-domain": "cluster.local"},
        {"name": "d", "prefix": "/d/", "resource": "storageclasses.storage.k8s.io"},
    ]);
    for config in [
        json!({}),
        json!({"schemas": ["v1"]}),
        json!({"schemas": ["contiv", "v1"], "namespaces": {"exclude": ["shop"]}}),
        json!({"resources": {"pods": false, "endpoints": false}}),
        json!({"resources": {"pods": false, "sfc-pods": true}}),
        json!({"resources": {"sfc-pods": false, "nodes": false}}),
        json!({"schemas": ["v1"], "resources": {"pods": false, "endpoints": {}}}),
        json!({"schemas": ["v1"], "resources": {"pods": false, "pods-by-node": true, "servicecidrs": false}}),
        json!({"schemas": ["v1"], "resources": {"firewall": true, "pods": false, "namespaces": false, "networkpolicies": false}}),
        json!({"schemas": ["v1"], "resources": {"firewall": true, "nodes": false}, "firewall": {"cluster-policies": true}}),
        json!({"schemas": ["v1"], "resources": {"addresses": true, "pods": false, "nodes": false}, "addresses": {"labels": ["app"]}}),
        json!({"schemas": ["v1"], "firewall": {"cluster-policies": true}}),
        json!({"schemas": ["contiv", "v1"], "namespaces": listed}),
        json!({"namespaces": listed, "resources": {"namespaces": true, "nodes": {"label-selector": "edge"}}}),
        json!({"schemas": [], "custom": custom}),
        json!({"namespaces": listed, "custom": custom}),
    ] {
        let values = json!({"config": config, "rbac": {"clusterScoped": ["storageclasses.storage.k8s.io"]}});
        let objects = render("reflector", &values).unwrap();
        let file = text(&find(&objects, "ConfigMap", NAME)["data"]["ksr.yaml"]);
        let check = world.ksr().env("KSR_KUBECONFIG", &kubeconfig).config(file).args(&["check", "-o", "json"]);
        let needed: Vec<Value> = serde_saphyr::from_multiple(text(&check.run().await.json()["missing_rbac"])).unwrap();
        assert!(!grants(&needed).is_empty(), "{config}");
        assert_eq!(grants(&objects), grants(&needed), "{config}");
    }
}

#[test]
fn one_value_adds_the_right_to_read_the_clusters_identity() {
    for included in ["shop", "kube-system"] {
        let with = |guarded| {
            let values =
                json!({"config": {"namespaces": {"include": [included]}}, "rbac": {"clusterIdentity": guarded}});
            grants(&render("reflector", &values).unwrap())
        };
        let added: Vec<_> = with(true).difference(&with(false)).cloned().collect();
        assert_eq!(added, [r#""Role" in "kube-system": ["get"] [""] "namespaces""#]);
    }
}
