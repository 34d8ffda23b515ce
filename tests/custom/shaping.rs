//! Tests how an object becomes keys: expressions, conflicts, and objects that cannot be stored.

use std::time::{Duration, SystemTime};

use harness::objects::{endpoint_slice, namespaced, with};
use harness::{Etcd, Tenant, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn stores_the_object_as_json_without_what_changes_on_every_write() {
    let tenant = Tenant::start(KSR).await;
    let mut expected = tenant.kube.create(&config_map(&tenant, "listed", json!({"a": "1"}))).await;
    let _ksr = reflect(&tenant, "configmaps", json!({})).ready().await;
    let key = format!("{PREFIX}{}/listed", tenant.namespace);
    for field in ["managedFields", "resourceVersion"] {
        assert!(expected["metadata"].as_object_mut().unwrap().remove(field).is_some());
    }
    eventually_eq("the listed object is stored", async || tenant.store.json(&key).await, expected.clone()).await;

    tenant.kube.patch(&expected, json!({"data": {"a": "2"}})).await;
    expected["data"]["a"] = "2".into();
    eventually_eq("the watched object has the same shape", async || tenant.store.json(&key).await, expected).await;
}

#[tokio::test]
async fn an_object_gives_no_key_one_or_many() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let entries = "object.data.keys.split(',').filter(key, key != '').map(key, \
                   {key: key == 'text' ? 'as \"is\"' : {'size': size(key) + 1, 'on': [true, null]}})";
    let shape = json!({"filter": "object.data.on == 'yes'", "entries": entries});
    let object = config_map(&tenant, "one", json!({"on": "yes", "keys": "text,a/b"}));
    kube.create(&object).await;
    let ksr = reflect(&tenant, "configmaps", shape).spawn();
    wait_for_texts(store, json!({"text": "as \"is\"", "a/b": r#"{"on":[true,null],"size":4}"#})).await;

    for (data, keys) in [
        (json!({"keys": "text"}), &["text"][..]),
        (json!({"on": "no"}), &[]),
        (json!({"on": "yes"}), &["text"]),
        (json!({"keys": ""}), &[]),
    ] {
        kube.patch(&object, json!({"data": data})).await;
        wait_for_keys(store, PREFIX, keys).await;
    }
    assert_eq!(ksr.metric("ksr_errors_total").await, 0.0);
}

#[tokio::test]
async fn the_oldest_object_has_a_shared_key_and_the_next_takes_over() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let [oldest, second, third] = ["z", "a", "b"].map(|name| config_map(&tenant, name, json!({"shared": name})));
    let created = kube.create(&oldest).await;
    let created = humantime::parse_rfc3339(created["metadata"]["creationTimestamp"].as_str().unwrap()).unwrap();
    eventually("timestamps have moved on", async || SystemTime::now() > created + Duration::from_secs(1)).await;
    kube.create(&second).await;
    kube.create(&third).await;

    let ksr = reflect(&tenant, "configmaps", json!({"entries": "object.data"})).spawn();
    let conflict = problem(&ksr, "b").await;
    assert_eq!(conflict["kind"], "conflict");
    assert_says(&conflict["reason"], &format!("/things/shared is given by {}/z and", tenant.namespace));
    assert_eq!(ksr.metric("ksr_key_conflicts").await, 1.0);
    wait_for_texts(store, json!({"shared": "z"})).await;
    let first_written = store.get("/things/shared").await.unwrap().create_revision();

    kube.delete(&oldest).await;
    wait_for_texts(store, json!({"shared": "a"})).await;
    kube.patch(&second, json!({"data": {"shared": null, "own": "a"}})).await;
    wait_for_texts(store, json!({"shared": "b", "own": "a"})).await;
    assert_eq!(store.get("/things/shared").await.unwrap().create_revision(), first_written);
    eventually_eq("the conflict is over", async || ksr.metric("ksr_key_conflicts").await, 0.0).await;
}

#[tokio::test]
async fn no_key_leaves_the_prefix() {
    let tenant = Tenant::start(KSR).await;
    let ksr = reflect(&tenant, "configmaps", json!({"entries": "{object.data.key: 'x'}"})).ready().await;
    let keys = ["../out", "a/../../out", "..", ".", "", "/registry/pods/x", "a//b", "a/", "a\0b", "a\nb", "\u{1b}[2J"];
    for (index, key) in keys.iter().enumerate() {
        tenant.kube.create(&config_map(&tenant, &format!("bad{index}"), json!({"key": key}))).await;
    }
    tenant.kube.create(&config_map(&tenant, "good", json!({"key": "..a/b c/é"}))).await;
    for index in 0..keys.len() {
        assert_says(&problem(&ksr, &format!("bad{index}")).await["reason"], "the key");
    }
    wait_for_keys(&tenant.store, PREFIX, &["..a/b c/é"]).await;
    let mut everything = tenant.store.keys("").await;
    everything.retain(|key| !key.starts_with(harness::V1));
    assert_eq!(everything, ["/things/..a/b c/é"]);
}

#[tokio::test]
async fn a_failing_object_keeps_its_last_good_keys_also_across_restarts() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let launch = || reflect(&tenant, "configmaps", json!({"entries": "{object.metadata.name: int(object.data.n)}"}));
    let [fragile, other] = ["fragile", "other"].map(|name| config_map(&tenant, name, json!({"n": "1"})));
    kube.create(&fragile).await;
    let mut ksr = launch().spawn();
    wait_for_texts(store, json!({"fragile": "1"})).await;

    kube.patch(&fragile, json!({"data": {"n": "many"}})).await;
    kube.create(&other).await;
    assert_eq!(problem(&ksr, "fragile").await["kind"], "not_stored");
    wait_for_texts(store, json!({"fragile": "1", "other": "1"})).await;
    ksr.wait_until_ready().await;

    kube.patch(&fragile, json!({"data": {"n": "2"}})).await;
    wait_for_texts(store, json!({"fragile": "2", "other": "1"})).await;
    eventually_eq("the report is withdrawn", async || ksr.metric("ksr_objects_not_stored").await, 0.0).await;

    ksr.terminate().await;
    kube.patch(&fragile, json!({"data": {"n": "many"}})).await;
    kube.delete(&other).await;
    for _ in 0..2 {
        let mut ksr = launch().spawn();
        problem(&ksr, "fragile").await;
        ksr.wait_for_state(REFLECTOR, "synced").await;
        ksr.terminate().await;
        assert_eq!(texts(store, PREFIX).await, json!({"fragile": "2"}));
    }
    let diff = launch().args(&["diff"]).run().await;
    assert!(diff.code == 1 && diff.stderr.contains("/fragile") && !diff.stdout.contains("etcd equals"), "{diff:?}");

    let _ksr = launch().ready().await;
    kube.delete(&fragile).await;
    wait_for_texts(store, json!({})).await;
    wait_for_keys(store, &format!("{}owners/", harness::V1), &[]).await;
}

#[tokio::test]
async fn a_mistyped_expression_deletes_nothing() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&config_map(&tenant, "settings", json!({"a": "1", "b": "2"}))).await;
    for entries in ["object.data", "object.dta"] {
        let mut ksr = reflect(&tenant, "configmaps", json!({"entries": entries})).spawn();
        ksr.wait_for_state(REFLECTOR, "synced").await;
        ksr.terminate().await;
        assert_eq!(texts(&tenant.store, PREFIX).await, json!({"a": "1", "b": "2"}));
    }
}

#[tokio::test]
async fn the_keys_of_a_map_can_be_put_in_order() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&config_map(&tenant, "m", json!({"d": "", "b": "", "e": "", "a": "", "c": ""}))).await;
    let _ksr = reflect(&tenant, "configmaps", json!({"entries": "{'m': object.data.map(k, k).sort().join()}"})).spawn();
    wait_for_texts(&tenant.store, json!({"m": "abcde"})).await;
}

#[tokio::test]
async fn an_expression_of_the_wrong_type_is_reported() {
    let tenant = Tenant::start(KSR).await;
    let shape = json!({
        "filter": "object.metadata.name == 'filter' ? 'yes' : true",
        "entries": "{'text': 'x', 'number': {1: 'x'}}[object.metadata.name]",
    });
    let ksr = reflect(&tenant, "configmaps", shape).spawn();
    for (name, why) in [("filter", "not true or false"), ("text", "not a map"), ("number", "not a string")] {
        tenant.kube.create(&config_map(&tenant, name, json!({}))).await;
        assert_says(&problem(&ksr, name).await["reason"], why);
    }
}

#[tokio::test]
async fn an_entry_can_choose_that_a_failing_object_loses_its_keys() {
    let tenant = Tenant::with_etcd(KSR, Etcd::started(&["--max-request-bytes=100000"])).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let entries = "{object.metadata.name: int(object.data.n), ?'text': object.data.?text}";
    let launch = || reflect(&tenant, "configmaps", json!({"entries": entries, "on-error": "delete"}));
    let [watched, listed] = ["watched", "listed"].map(|name| config_map(&tenant, name, json!({"n": "1"})));
    kube.create(&watched).await;
    kube.create(&listed).await;
    let mut ksr = launch().spawn();
    wait_for_texts(store, json!({"watched": "1", "listed": "1"})).await;
    kube.patch(&watched, json!({"data": {"n": "many"}})).await;
    wait_for_texts(store, json!({"listed": "1"})).await;
    ksr.wait_for_log("loses its keys").await;

    ksr.terminate().await;
    kube.patch(&listed, json!({"data": {"n": "many"}})).await;
    kube.patch(&watched, json!({"data": {"n": "2", "text": "short"}})).await;
    let ksr = launch().spawn();
    wait_for_texts(store, json!({"watched": "2", "text": "short"})).await;
    assert_eq!(problem(&ksr, "listed").await["kind"], "not_stored");

    kube.patch(&watched, json!({"data": {"text": "long".repeat(50_000)}})).await;
    assert_says(&problem(&ksr, "watched").await["reason"], "--max-request-bytes");
    wait_for_texts(store, json!({})).await;
}

#[tokio::test]
async fn an_emptied_slice_loses_its_keys_and_equal_values_are_no_conflict() {
    let tenant = Tenant::start(KSR).await;
    let slice =
        |name, address| with(endpoint_slice(&tenant.namespace, name), json!({"endpoints": [{"addresses": [address]}]}));
    let [one, other] = [slice("one", "192.0.2.1"), slice("other", "192.0.2.2")];
    tenant.kube.create(&one).await;
    tenant.kube.create(&other).await;
    let entries = "object.?endpoints.orValue([]).map(end, {end.addresses[0]: cluster, 'any': 'yes'})";
    let ksr = reflect(&tenant, "endpointslices.discovery.k8s.io", json!({"entries": entries})).ready().await;
    wait_for_texts(&tenant.store, json!({"192.0.2.1": "default", "192.0.2.2": "default", "any": "yes"})).await;
    eventually_eq("the status has both", async || ksr.metric("ksr_objects{").await, 2.0).await;
    assert_eq!(ksr.metric("ksr_key_conflicts").await, 0.0);

    assert_eq!(tenant.kube.patch(&one, json!({"endpoints": []})).await["endpoints"], Value::Null);
    wait_for_texts(&tenant.store, json!({"192.0.2.2": "default", "any": "yes"})).await;
}

#[tokio::test]
async fn secrets_that_are_asked_for_are_stored_and_never_quoted() {
    let tenant = Tenant::start(KSR).await;
    let secret = |name, key| namespaced("v1", "Secret", &tenant.namespace, name, json!({"stringData": {"key": key}}));
    tenant.kube.create(&secret("good", "opened")).await;
    tenant.kube.create(&secret("bad", "../hunter2")).await;
    let shape = json!({"allow-secrets": true, "entries": "{string(base64.decode(object.data.key)): 'x'}"});
    let ksr = reflect(&tenant, "secrets", shape).args(&["--log-level=debug"]).spawn();
    wait_for_texts(&tenant.store, json!({"opened": "x"})).await;
    assert_says(&problem(&ksr, "bad").await["reason"], "hidden");
    for text in [ksr.log(), ksr.get("/status").await.1, ksr.get("/").await.1] {
        assert!(text.contains("/bad") && !text.contains("hunter2"), "{text}");
    }
}
