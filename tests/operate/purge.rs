//! Tests `ksr purge`.

use harness::objects::{pod, service};
use harness::{CONTIV, Tenant, V1};
use serde_json::json;

use crate::support::*;

async fn populated() -> Tenant {
    let tenant = Tenant::start(KSR).await;
    let namespace = &tenant.namespace;
    for object in [pod(namespace, "web"), service(namespace, "web"), note(namespace, "note", "key", "value")] {
        tenant.kube.create(&object).await;
    }
    tenant
}

#[tokio::test]
async fn shows_what_would_go_and_then_removes_that_alone() {
    let tenant = populated().await;
    let store = &tenant.store;
    let launch = || tenant.ksr_with(WITH_NOTES).env("KSR_SCHEMA", "contiv,v1");
    let foreign = [
        "/ksr/v1/default-2/pods/a/b",
        "/notes-2/a",
        "/vnf-agent/contiv-ksr/allocatedIDs/1",
        "/vnf-agent/contiv-ksr/k8s/podsfoo",
        "/vnf-agent/node-1/config",
    ];
    for key in foreign {
        store.put(key, "x").await;
    }
    let mut ksr = leading(launch()).await;
    store.wait_for(&format!("{CONTIV}status/gauges")).await;
    assert_has(&run(launch(), "purge --yes", 1).await.stdout, "Refused");
    assert_eq!(store.count("/notes/").await, 1);
    ksr.terminate().await;

    let revision = store.revision().await;
    let preview = run(launch(), "purge", 1).await.stdout;
    assert_row(&preview, &format!("v1/pods {V1}pods/ 1"));
    assert_row(&preview, "custom/notes /notes/ 1");
    assert_has(&preview, "Add --yes to delete these 6 keys");
    assert_eq!(store.revision().await, revision);

    let report = run(launch(), "purge --yes -o json", 0).await.json();
    assert_eq!([&report["purged"], &report["keys"]], [&json!(true), &json!(6)]);
    assert_eq!(store.keys("").await, foreign);
    assert_eq!(run(launch(), "purge", 0).await.stdout, "ksr has no objects in etcd under these settings.\n");
}

#[tokio::test]
async fn removes_one_reflector_that_was_turned_off() {
    let tenant = populated().await;
    sync_once(tenant.ksr_with(WITH_NOTES)).await;
    let before = tenant.store.keys("").await;

    run(tenant.ksr_with("schemas: [v1]\nresources: {services: false}"), "purge v1/services --yes", 0).await;
    run(tenant.ksr(), "purge custom/notes --yes", 0).await;
    let (gone, kept): (Vec<_>, Vec<_>) =
        before.into_iter().partition(|key| key.contains("/services/") || key.contains("/notes/"));
    assert!(gone.contains(&format!("{V1}status/services/complete")));
    assert_eq!(tenant.store.keys("").await, kept);
    assert_has(&run(tenant.ksr_with(WITH_NOTES), "purge v1/pod --yes", 2).await.stderr, "did you mean `v1/pods`?");
}

#[tokio::test]
async fn keeps_a_prefix_that_was_never_adopted() {
    let tenant = populated().await;
    tenant.store.put("/notes/theirs", "x").await;
    let mut ksr = tenant.ksr_with(WITH_NOTES).spawn();
    ksr.wait_for_state("custom/notes", "failed").await;
    ksr.wait_for_state("v1/pods", "synced").await;
    ksr.terminate().await;
    run(tenant.ksr_with(WITH_NOTES), "purge --yes", 0).await;
    assert_eq!(tenant.store.keys("").await, ["/notes/theirs"]);
}

#[tokio::test]
async fn refuses_while_contiv_ksr_leads() {
    let tenant = populated().await;
    sync_once(tenant.ksr()).await;
    let lease = lead_as_contiv_ksr(&tenant.store).await;
    let revision = tenant.store.revision().await;
    assert_has(&run(tenant.ksr(), "purge --yes", 1).await.stdout, "Refused: another program");
    assert_eq!(tenant.store.revision().await, revision);

    tenant.store.0.clone().lease_revoke(lease).await.unwrap();
    run(tenant.ksr(), "purge --yes", 0).await;
    assert_eq!(tenant.store.count("").await, 0);
}

#[tokio::test]
async fn removes_the_contiv_schema_beside_a_ksr_that_has_moved_on() {
    let tenant = populated().await;
    sync_once(tenant.ksr()).await;
    let _ksr = leading(tenant.ksr_with(WITH_NOTES)).await;
    run(tenant.ksr_with(WITH_NOTES), "purge contiv --yes", 0).await;
    assert_eq!((tenant.store.count(CONTIV).await, tenant.store.count("/notes/").await), (0, 1));
}

#[tokio::test]
async fn an_instance_that_has_other_reflectors_is_no_reason_to_refuse() {
    let tenant = Tenant::start(KSR).await;
    let left_over = format!("{V1}pods-by-node/n1/shop/web");
    tenant.store.put(&left_over, "x").await;
    let launch = || tenant.ksr_with(&WITH_NOTES.replace("[v1]", "[]"));
    let _ksr = leading(launch()).await;
    assert_has(&run(launch(), "purge custom/notes --yes", 1).await.stdout, "is alive");
    run(launch(), "purge v1/pods-by-node --yes", 0).await;
    assert!(tenant.store.get(&left_over).await.is_none());
}
