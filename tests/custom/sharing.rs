//! Tests prefixes that several entries share. Two `--cluster` names, each with its own label, stand for two clusters.

use harness::objects::with;
use harness::{Etcd, Ksr, Launch, Tenant, eventually_eq};
use serde_json::{Value, json};

use crate::support::*;

fn member(tenant: &Tenant, cluster: &str, more: Value) -> Launch {
    let entry = json!({"shared": true, "entries": "object.data", "label-selector": format!("in={cluster}")});
    reflect(tenant, "configmaps", with(entry, more)).args(&["--cluster", cluster])
}

async fn start(tenant: &Tenant, cluster: &str) -> Ksr {
    let ksr = member(tenant, cluster, json!({})).spawn();
    ksr.wait_until_leading().await;
    ksr
}

/// Creates the cluster's one object, which is named after the cluster.
async fn create(tenant: &Tenant, cluster: &str, data: Value) -> Value {
    let object = with(config_map(tenant, cluster, data), json!({"metadata": {"labels": {"in": cluster}}}));
    tenant.kube.create(&object).await;
    object
}

#[tokio::test]
async fn a_key_goes_to_the_first_cluster_by_name_and_passes_on_without_a_delete() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let b = create(&tenant, "b", json!({"both": "2", "only-b": "2"})).await;
    let mut second = start(&tenant, "b").await;
    let a = create(&tenant, "a", json!({"both": "1", "only-a": "1"})).await;
    let mut first = start(&tenant, "a").await;
    wait_for_texts(store, json!({"both": "1", "only-a": "1", "only-b": "2"})).await;
    assert_says(&problem(&second, "b").await["reason"], "/things/both is also given by custom/things of cluster a");
    let explained =
        member(&tenant, "b", json!({})).args(&["explain", "things", "b", "-n", &tenant.namespace]).run().await;
    assert!(explained.stdout.contains("conflict") && explained.stdout.contains("of cluster a"), "{explained:?}");

    first.terminate().await;
    second.terminate().await;
    kube.patch(&b, json!({"data": {"both": "3", "only-b": null}})).await;
    let second = start(&tenant, "b").await;
    let _first = start(&tenant, "a").await;
    wait_for_texts(store, json!({"both": "1", "only-a": "1"})).await;
    assert_eq!(member(&tenant, "b", json!({})).args(&["diff"]).run().await.code, 0);

    kube.delete(&a).await;
    wait_for_texts(store, json!({"both": "3"})).await;
    eventually_eq("the conflict is over", async || second.metric("ksr_key_conflicts").await, 0.0).await;
    assert_eq!(store.history("/things/both").await, [2, 1, 3].map(|value| Some(json!(value))));
    kube.delete(&b).await;
    wait_for_texts(store, json!({})).await;
    wait_for_keys(store, "/ksr/v1/_shared/%2Fthings%2F/", &["/a,things,", "/b,things,"]).await;
}

#[tokio::test]
async fn a_key_is_not_left_to_a_cluster_that_is_down() {
    let tenant = Tenant::start(KSR).await;
    let a = create(&tenant, "a", json!({"both": "1"})).await;
    create(&tenant, "b", json!({"both": "2"})).await;
    create(&tenant, "c", json!({"both": "3"})).await;
    let _others = (start(&tenant, "a").await, start(&tenant, "c").await);
    start(&tenant, "b").await.terminate().await;
    tenant.kube.delete(&a).await;
    wait_for_texts(&tenant.store, json!({})).await;
    assert_eq!(member(&tenant, "c", json!({})).args(&["diff"]).run().await.code, 1);
    let _second = start(&tenant, "b").await;
    wait_for_texts(&tenant.store, json!({"both": "2"})).await;
}

#[tokio::test]
async fn purge_takes_out_one_sharer_beside_another_that_runs() {
    let tenant = Tenant::with_etcd(KSR, Etcd::started(&["--max-txn-ops=16"])).await;
    let many = |value: &str| (0..100).map(|index| (format!("{value}-{index}"), value)).collect::<Value>();
    create(&tenant, "a", with(many("1"), json!({"both": "1"}))).await;
    create(&tenant, "b", json!({"both": "2", "only-b": "2"})).await;
    tenant.store.put("/things/by-hand", "x").await;
    let mut first = start(&tenant, "a").await;
    let _second = start(&tenant, "b").await;
    let purge = async || member(&tenant, "a", json!({})).args(&["purge", "--yes", "-o", "json"]).run().await;
    assert_eq!(purge().await.code, 1);

    first.terminate().await;
    assert_eq!(purge().await.json()["keys"], 100);
    wait_for_texts(&tenant.store, json!({"both": "2", "only-b": "2", "by-hand": "x"})).await;
    assert!(tenant.store.history("/things/both").await.iter().all(Option::is_some));
    assert!(tenant.store.keys("/ksr/").await.iter().all(|key| !key.contains("/a/") && !key.contains("/a,")));
}

#[tokio::test]
async fn another_writers_key_is_left_alone_until_it_is_adopted() {
    let tenant = Tenant::start(KSR).await;
    let store = &tenant.store;
    for key in ["wanted", "other"] {
        store.put(&format!("{PREFIX}{key}"), "x").await;
    }
    create(&tenant, "a", json!({"wanted": "1", "free": "1"})).await;
    let mut ksr = start(&tenant, "a").await;
    assert_says(&problem(&ksr, "a").await["reason"], "another writer");
    assert_eq!(texts(store, PREFIX).await, json!({"wanted": "x", "other": "x", "free": "1"}));
    assert_eq!(member(&tenant, "a", json!({})).args(&["diff"]).run().await.code, 1);
    ksr.terminate().await;

    let _ksr = member(&tenant, "a", json!({"adopt": true})).spawn();
    wait_for_texts(store, json!({"wanted": "1", "other": "x", "free": "1"})).await;
}

#[tokio::test]
async fn sharing_takes_everyones_word_and_the_same_prefix() {
    let tenant = Tenant::start(KSR).await;
    create(&tenant, "a", json!({"a": "1"})).await;
    create(&tenant, "b", json!({"b": "2"})).await;
    let mut first = start(&tenant, "a").await;
    let refusal = async |launch: Launch| {
        let mut ksr = launch.spawn();
        ksr.wait_for_state(REFLECTOR, "failed").await;
        let reason = ksr.reflector(REFLECTOR).await["reason"].clone();
        ksr.terminate().await;
        reason
    };
    for launch in [
        member(&tenant, "b", json!({"shared": false, "adopt": true})),
        member(&tenant, "b", json!({"prefix": "/things/inner/"})),
        member(&tenant, "b", json!({})).args(&["--root", "/other"]),
    ] {
        assert_says(&refusal(launch).await, "custom/things of /ksr/v1/a/ (sharing takes");
    }
    first.terminate().await;
    for change in [json!({"shared": false}), json!({"prefix": "/moved/"})] {
        assert_says(&refusal(member(&tenant, "a", change)).await, "ksr purge custom/things");
    }
    assert_eq!(texts(&tenant.store, PREFIX).await, json!({"a": "1"}));
}

#[tokio::test]
async fn an_entry_that_begins_to_share_keeps_track_of_its_keys() {
    for (entries, kept, gone) in [(json!("object.data"), "kept", "gone"), (Value::Null, "NS/a", "NS/doomed")] {
        let tenant = Tenant::start(KSR).await;
        let [kept, gone] = [kept, gone].map(|key| key.replace("NS", &tenant.namespace));
        let doomed =
            with(config_map(&tenant, "doomed", json!({"gone": "1"})), json!({"metadata": {"labels": {"in": "a"}}}));
        tenant.kube.create(&doomed).await;
        let a = create(&tenant, "a", json!({"kept": "1"})).await;
        let launch = |shared| member(&tenant, "a", json!({"shared": shared, "entries": entries}));
        let mut ksr = launch(false).spawn();
        tenant.store.wait_for(&format!("{PREFIX}{gone}")).await;
        ksr.wait_until_leading().await;
        ksr.terminate().await;

        tenant.kube.delete(&doomed).await;
        tenant.kube.patch(&a, json!({"data": {"kept": "changed"}})).await;
        let _ksr = launch(true).ready().await;
        create(&tenant, "b", json!({"z": "2"})).await;
        let _second = start(&tenant, "b").await;
        wait_for_keys(&tenant.store, PREFIX, &[&kept, "z"]).await;
        assert_says(&texts(&tenant.store, PREFIX).await[&kept], "changed");
        assert_eq!(tenant.store.count("/ksr/v1/a/owners/").await, 0);
    }
}

#[tokio::test]
async fn status_and_check_name_an_owner_that_is_not_running() {
    let tenant = Tenant::start(KSR).await;
    create(&tenant, "old", json!({"a": "1", "b": "2"})).await;
    let mut old = start(&tenant, "old").await;
    let _new = start(&tenant, "new").await;
    wait_for_texts(&tenant.store, json!({"a": "1", "b": "2"})).await;
    let ask = async |command| member(&tenant, "new", json!({})).args(&[command]).run().await;
    assert!(!ask("status").await.stdout.contains("cluster old"));

    old.terminate().await;
    let purge = "purge custom/things --cluster old --yes";
    for command in ["status", "check"] {
        let said = ask(command).await.stdout;
        assert!(
            said.contains("custom/things of cluster old") && said.contains("2 of the keys") && said.contains(purge),
            "{said}"
        );
    }
    assert_eq!(ask("check").await.code, 0);
    let words: Vec<_> = purge.split(' ').collect();
    assert_eq!(reflect(&tenant, "configmaps", json!({"shared": true})).args(&words).run().await.code, 0);
    assert!(!ask("status").await.stdout.contains("cluster old"));
    wait_for_texts(&tenant.store, json!({})).await;
}
