//! Tests `ksr diff`.

use harness::objects::{pod, with};
use harness::{CONTIV, Tenant, V1};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn lists_missing_stale_and_differing_keys_and_writes_nothing() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let namespace = &tenant.namespace;
    let launch = || tenant.ksr_with(WITH_NOTES);
    let [changed, deleted, garbled, same] = ["changed", "deleted", "garbled", "same"].map(|name| pod(namespace, name));
    for pod in [&changed, &deleted, &garbled, &same] {
        kube.create(pod).await;
    }
    kube.label(&changed, "app", "old").await;
    sync_once(launch()).await;
    assert_eq!(run(launch(), "diff", 0).await.stdout, "etcd equals the cluster: 4 keys.\n");
    assert_eq!(run(launch(), "diff -o json", 0).await.json()["equal"], true);

    let key = |name| format!("{V1}pods/{namespace}/{name}");
    kube.label(&changed, "app", "new").await;
    kube.delete(&deleted).await;
    tenant.store.put(&key("garbled"), [0xff; 4]).await;
    kube.create(&pod(namespace, "new")).await;
    kube.create(&note(namespace, "bad", "..", "")).await;
    let revision = tenant.store.revision().await;

    let (table, report) = tokio::join!(run(launch(), "diff", 1), run(launch(), "diff -o json", 1));
    assert_row(&table.stdout, &format!(r#"differs {} metadata.labels.app: "old" should be "new""#, key("changed")));
    assert_has(&table.stdout, "the stored value cannot be decoded");
    assert_row(&table.stdout, "1 missing, 1 stale, 2 differing.");
    assert_has(&table.stderr, "/bad is not compared");
    let differences = &report.json()["differences"];
    assert_eq!(column(differences, "key"), json!(["changed", "deleted", "garbled", "new"].map(key)));
    assert_eq!(column(differences, "kind"), json!(["differs", "stale", "differs", "missing"]));
    assert_eq!(differences[0]["fields"], json!([{"path": "metadata.labels.app", "cluster": "new", "store": "old"}]));
    assert_eq!(tenant.store.revision().await, revision);
}

#[tokio::test]
async fn works_beside_contiv_ksr_and_its_order_of_labels() {
    let tenant = Tenant::start(KSR).await;
    let labels = json!({"metadata": {"labels": {"a": "1", "b": "2", "c": "3"}}});
    tenant.kube.create(&with(pod(&tenant.namespace, "web"), labels)).await;
    sync_once(tenant.ksr()).await;
    lead_as_contiv_ksr(&tenant.store).await;
    let key = format!("{CONTIV}k8s/pod/web/namespace/{}", tenant.namespace);
    let mut value = tenant.store.json(&key).await;
    value["label"].as_array_mut().unwrap().reverse();
    tenant.store.put(&key, value.to_string()).await;
    run(tenant.ksr(), "diff", 0).await;

    value["label"][0]["value"] = "9".into();
    tenant.store.put(&key, value.to_string()).await;
    assert_has(&run(tenant.ksr(), "diff", 1).await.stdout, r#"label[2].value: "9" should be "3""#);
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_is_an_error_and_no_verdict() {
    let tenant = Tenant::start(KSR).await;
    for (launch, server) in [(without_etcd(tenant.ksr()), "etcd"), (without_cluster(&tenant), "API server")] {
        let ran = run(launch, "diff", 2).await;
        assert_has(&ran.stderr, server);
        assert_eq!(ran.stdout, "");
    }
}

#[tokio::test]
async fn its_verdict_survives_a_closed_pipe() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&pod(&tenant.namespace, "missing")).await;
    let mut launch = tenant.ksr().args(&["diff"]);
    let closed = std::io::pipe().unwrap().1;
    assert_eq!(launch.command.stdout(closed).status().unwrap().code(), Some(1));
}

#[tokio::test]
async fn compares_only_the_resources_that_are_named() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    let launch = || tenant.ksr_with(&WITH_NOTES.replace("[v1]", "[v1, contiv]"));
    run(launch(), "diff svc notes", 0).await;
    for (words, reflectors) in [("po,svc", json!(["v1/pods", "contiv/pods"])), ("v1/pods", json!(["v1/pods"]))] {
        let found = run(launch(), &format!("diff {words} -o json"), 1).await.json();
        assert_eq!(column(&found["differences"], "reflector"), reflectors);
    }
    assert_has(&run(launch(), "diff servces", 2).await.stderr, "did you mean `services`?");
}
