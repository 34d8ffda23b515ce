//! Tests a resource that arrives late, is removed, comes back, or changes its version.

use harness::objects::{namespaced, pod};
use harness::{Tenant, V1};
use serde_json::{Value, json};

use crate::support::*;

/// Returns an API group for this tenant alone, because definitions have no namespace.
fn group(tenant: &Tenant) -> String {
    format!("{}.example.com", tenant.namespace)
}

fn gadget(tenant: &Tenant, version: &str, name: &str) -> Value {
    namespaced(&format!("{}/{version}", group(tenant)), "Gadget", &tenant.namespace, name, json!({}))
}

fn gadgets(tenant: &Tenant) -> harness::Launch {
    let entries = "{object.metadata.name: object.apiVersion.split('/')[1]}";
    reflect(tenant, &format!("gadgets.{}", group(tenant)), json!({"entries": entries}))
}

#[tokio::test]
async fn follows_a_definition_that_comes_late_goes_and_comes_back() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let crd = definition(&group(&tenant), "Gadget", &["v1"]);
    let ksr = gadgets(&tenant).args(&["--schema=v1", "--resources=pods"]).ready().await;
    ksr.wait_until_leading().await;
    let status = ksr.reflector(REFLECTOR).await;
    assert_eq!(status["state"], "waiting");
    assert_says(&status["reason"], "does not serve gadgets.");
    kube.create(&pod(&tenant.namespace, "web")).await;
    store.wait_for(&format!("{V1}pods/{}/web", tenant.namespace)).await;

    install(kube, &crd).await;
    kube.create(&gadget(&tenant, "v1", "first")).await;
    wait_for_texts(store, json!({"first": "v1"})).await;
    store.wait_for(&format!("{MARKERS}live")).await;

    uninstall(kube, &crd).await;
    ksr.wait_for_state(REFLECTOR, "waiting").await;
    wait_for_texts(store, json!({})).await;
    store.wait_until_gone(&format!("{MARKERS}live")).await;
    assert_eq!(ksr.get("/readyz").await.0, 200);

    install(kube, &crd).await;
    kube.create(&gadget(&tenant, "v1", "second")).await;
    wait_for_texts(store, json!({"second": "v1"})).await;
    ksr.wait_for_state(REFLECTOR, "synced").await;
}

#[tokio::test]
async fn sweeps_a_resource_that_was_removed_while_it_was_down() {
    let tenant = Tenant::start(KSR).await;
    let crd = definition(&group(&tenant), "Gadget", &["v1"]);
    install(&tenant.kube, &crd).await;
    tenant.kube.create(&gadget(&tenant, "v1", "first")).await;
    let mut ksr = gadgets(&tenant).spawn();
    ksr.wait_for_state(REFLECTOR, "synced").await;
    ksr.terminate().await;

    uninstall(&tenant.kube, &crd).await;
    assert_eq!(tenant.store.keys(PREFIX).await, ["first"]);
    let ksr = gadgets(&tenant).spawn();
    wait_for_texts(&tenant.store, json!({})).await;
    ksr.wait_for_state(REFLECTOR, "waiting").await;
}

#[tokio::test]
async fn follows_a_change_of_served_version_without_deleting_keys() {
    let tenant = Tenant::start(KSR).await;
    let crd = definition(&group(&tenant), "Gadget", &["v1beta1"]);
    install(&tenant.kube, &crd).await;
    tenant.kube.create(&gadget(&tenant, "v1beta1", "first")).await;
    let _ksr = gadgets(&tenant).spawn();
    wait_for_texts(&tenant.store, json!({"first": "v1beta1"})).await;
    let created = async || tenant.store.get("/things/first").await.unwrap().create_revision();
    let before = created().await;

    let upgraded = definition(&group(&tenant), "Gadget", &["v1beta1", "v1"]);
    tenant.kube.patch(&crd, json!({"spec": upgraded["spec"]})).await;
    wait_for_texts(&tenant.store, json!({"first": "v1"})).await;
    tenant.kube.create(&gadget(&tenant, "v1", "second")).await;
    wait_for_texts(&tenant.store, json!({"first": "v1", "second": "v1"})).await;
    assert_eq!(created().await, before);
}

#[tokio::test]
async fn a_misspelt_resource_sweeps_nothing() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&config_map(&tenant, "kept", json!({}))).await;
    let mut ksr = reflect(&tenant, "configmaps", json!({})).spawn();
    ksr.wait_for_state(REFLECTOR, "synced").await;
    ksr.terminate().await;

    let mut ksr = reflect(&tenant, "configmaps.example.com", json!({})).spawn();
    ksr.wait_for_state(REFLECTOR, "waiting").await;
    ksr.wait_until_leading().await;
    harness::eventually("etcd has been read", async || ksr.metric("ksr_resyncs_total").await > 0.0).await;
    // Stopping flushes any write that ksr had pending.
    ksr.terminate().await;
    assert_eq!(tenant.store.keys(PREFIX).await, [format!("{}/kept", tenant.namespace)]);
}

#[tokio::test]
async fn a_pinned_version_that_is_no_longer_served_deletes_nothing() {
    let tenant = Tenant::start(KSR).await;
    let crd = definition(&group(&tenant), "Gadget", &["v1beta1"]);
    install(&tenant.kube, &crd).await;
    tenant.kube.create(&gadget(&tenant, "v1beta1", "first")).await;
    let mut ksr = reflect(&tenant, &format!("gadgets.{}", group(&tenant)), json!({"version": "v1beta1"})).spawn();
    ksr.wait_for_state(REFLECTOR, "synced").await;

    let upgraded = definition(&group(&tenant), "Gadget", &["v1beta1", "v1"]);
    tenant.kube.patch(&crd, json!({"spec": upgraded["spec"]})).await;
    ksr.wait_for_log("change or remove `version`").await;
    ksr.wait_for_state(REFLECTOR, "failed").await;
    ksr.terminate().await;
    assert_eq!(tenant.store.count(PREFIX).await, 1);
}

#[tokio::test]
async fn a_name_that_kubectl_would_take_is_refused_with_the_right_one() {
    let tenant = Tenant::start(KSR).await;
    for (given, meant) in [
        ("deployment.apps", "deployments.apps"),
        ("deploy", "deployments.apps"),
        ("deployments.v1.apps", "deployments.apps"),
        ("ing.networking", "ingresses.networking.k8s.io"),
        ("cm", "configmaps"),
    ] {
        let ran = reflect(&tenant, given, json!({})).args(&["check"]).run().await;
        assert!(ran.code == 1 && ran.stdout.contains(&format!("write `resource: {meant}`")), "{ran:?}");
    }
    let ksr = reflect(&tenant, "deployment.apps", json!({})).spawn();
    ksr.wait_for_state(REFLECTOR, "failed").await;
    assert_says(&ksr.reflector(REFLECTOR).await["reason"], "deployments.apps");
}

#[tokio::test]
async fn a_resource_that_cannot_be_watched_is_said_to_be() {
    let tenant = Tenant::start(KSR).await;
    let ran = reflect(&tenant, "componentstatuses", json!({})).args(&["check"]).run().await;
    assert!(ran.code == 1 && ran.stdout.contains("cannot both list and watch componentstatuses"), "{ran:?}");
}
