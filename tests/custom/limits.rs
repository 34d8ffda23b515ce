//! Tests the limits on what one object may cost.

use harness::objects::{endpoint_slice, namespaced, pod, with};
use harness::{Tenant, V1, eventually_eq, repository};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn an_object_over_the_budget_is_reported_by_every_replica_and_the_rest_flow() {
    let tenant = Tenant::start(KSR).await;
    install(&tenant.kube, &definition("budget.example.com", "Site", &["v1"])).await;
    let site = |name, count| {
        let hosts: Vec<_> = (0..count).map(|index| format!("{name}-{index}.example.com")).collect();
        namespaced("budget.example.com/v1", "Site", &tenant.namespace, name, json!({"spec": {"hosts": hosts}}))
    };
    let entry = |name, more| {
        with(json!({"name": name, "resource": "sites.budget.example.com", "prefix": format!("/{name}/")}), more)
    };
    let entries = json!([
        entry("things", json!({"entries": "object.spec.hosts.map(host, {host: object.spec})"})),
        entry("unique", json!({"filter": "object.spec.hosts.all(a, object.spec.hosts.exists_one(b, a == b))"})),
    ]);
    let launch = || tenant.ksr_with(&format!("schemas: [v1]\ncustom: {entries}"));
    tenant.kube.create(&site("huge", 5000)).await;
    tenant.kube.create(&site("large", 400)).await;
    let replicas = [launch().ready().await, launch().ready().await];

    tenant.kube.create(&site("small", 2)).await;
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    wait_for_keys(&tenant.store, PREFIX, &["small-0.example.com", "small-1.example.com"]).await;
    tenant.store.wait_for(&format!("/unique/{}/small", tenant.namespace)).await;
    tenant.store.wait_for(&format!("{V1}pods/{}/web", tenant.namespace)).await;
    for ksr in &replicas {
        assert_says(&problem(ksr, "huge").await["reason"], "too large together");
        assert_says(&problem(ksr, "large").await["reason"], "100 times");
        assert_says(
            &ksr.reflector("custom/unique").await["problems"][0]["reason"],
            "filter: it needs more than 4000000 steps",
        );
    }
    assert_eq!(replicas.each_ref().map(|ksr| ksr.log().matches("leading").count()), [1, 0]);
}

#[tokio::test]
async fn each_limit_admits_its_bound_and_no_more() {
    let tenant = Tenant::start(KSR).await;
    // A ConfigMap is too small to exceed the limit on values by itself.
    let entries = "has(object.data.half) ? [{object.data.key: object.data.half + object.data.half + object.data.rest}] \
                   : lists.range(int(object.data.keys)).map(n, {object.metadata.name + '/' + string(n): ''})";
    let ksr = reflect(&tenant, "configmaps", json!({"entries": entries})).spawn();
    let half = "v".repeat(750 << 10);
    for (name, data) in [
        ("most-keys", json!({"keys": "20000", "weight": half})),
        ("more-keys", json!({"keys": "20001", "weight": half})),
        ("grown", json!({"keys": "256"})),
        ("overgrown", json!({"keys": "1000"})),
        ("longest-key", json!({"key": "l".repeat(1024), "half": "", "rest": ""})),
        ("longer-key", json!({"key": "l".repeat(1025), "half": "", "rest": ""})),
        ("largest", json!({"key": "largest", "half": half, "rest": ""})),
        ("larger", json!({"key": "larger", "half": half, "rest": "v"})),
    ] {
        tenant.kube.create(&config_map(&tenant, name, data)).await;
    }
    for (name, why) in [
        ("more-keys", "limit is 20000"),
        ("overgrown", "100 times"),
        ("longer-key", "1024 bytes"),
        ("larger", "limit is 1536000"),
    ] {
        assert_says(&problem(&ksr, name).await["reason"], why);
    }
    eventually_eq("the rest is stored", async || tenant.store.count(PREFIX).await, 20_000 + 256 + 2).await;
    assert_eq!(tenant.store.get("/things/largest").await.unwrap().value().len(), 1500 << 10);
}

#[tokio::test]
async fn a_full_config_map_is_stored_whole() {
    let tenant = Tenant::start(KSR).await;
    let text = "a \"line\" <of> 16\n"[1..].repeat(1 << 16);
    tenant.kube.create(&config_map(&tenant, "full", json!({"text": text}))).await;
    let _ksr =
        reflect(&tenant, "configmaps", json!({"filter": "object.data.text.split('\\n').size() > 1"})).ready().await;
    let key = format!("{PREFIX}{}/full", tenant.namespace);
    tenant.store.wait_for(&key).await;
    assert!(text.len() == 1 << 20 && tenant.store.json(&key).await["data"]["text"] == text);
}

#[tokio::test]
async fn the_dns_recipe_in_cel_takes_a_full_slice_with_many_ports() {
    let tenant = Tenant::start(KSR).await;
    let endpoint = |index: usize| json!({"addresses": [format!("2001:db8::1:{index:x}")]});
    let port = |index| json!({"name": format!("port-{index}"), "port": 8000 + index});
    let labels = json!({"service.kubernetes.io/headless": "", "kubernetes.io/service-name": "db"});
    let endpoints: Value = (0..1000).map(endpoint).collect();
    let ports: Value = (0..10).map(port).collect();
    let more = json!({"metadata": {"labels": labels}, "addressType": "IPv6", "endpoints": endpoints, "ports": ports});
    tenant.kube.create(&with(endpoint_slice(&tenant.namespace, "db"), more)).await;

    let recipe = std::fs::read_to_string(repository().join(crate::coredns::RELEASED_RECIPE)).unwrap();
    let ksr = tenant.ksr_with(&recipe).spawn();
    ksr.wait_for_state("custom/dns-endpoints", "synced").await;
    assert_eq!(ksr.reflector("custom/dns-endpoints").await["problems"], json!([]));
    assert_eq!(tenant.store.count("/skydns/").await, 1000 * (2 + 10));
}
