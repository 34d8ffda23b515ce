//! Tests that one tenant's objects, or one entry's expressions, do not hurt the others.

use harness::objects::{namespace, namespaced, with};
use harness::{V1, World, eventually_eq};
use serde_json::{Value, json};

use crate::support::*;

/// Returns a ConfigMap from which [`EXPAND`] makes this many keys.
fn sized(namespace: &str, name: &str, keys: usize) -> Value {
    let data = json!({"keys": keys.to_string(), "weight": "w".repeat(4 * keys)});
    namespaced("v1", "ConfigMap", namespace, name, json!({"metadata": {"labels": {"sized": ""}}, "data": data}))
}

const EXPAND: &str = "lists.range(int(object.data.keys)).map(n, \
                      {object.metadata.namespace + '/' + object.metadata.name + '/' + string(n): ''})";

async fn world_with(objects: &[Value]) -> World {
    let world = World::start(KSR).await;
    for object in [namespace("hostile"), namespace("modest")].iter().chain(objects) {
        world.kube.create(object).await;
    }
    world
}

fn config(entries: Value) -> String {
    let entry = |more: &Value| with(json!({"resource": "configmaps", "label-selector": "sized"}), more.clone());
    format!("schemas: []\ncustom: {}", Value::from_iter(entries.as_array().unwrap().iter().map(entry)))
}

async fn wait_for_counts(world: &World, expected: [usize; 3]) {
    let count = async |folder| world.store.count(&format!("{PREFIX}{folder}/")).await;
    let counts = async || [count("hostile/large").await, count("hostile/small").await, count("modest/one").await];
    eventually_eq("the right objects have keys", counts, expected).await;
}

#[tokio::test]
async fn a_namespace_that_expands_too_much_loses_its_largest_object_until_there_is_room() {
    let world = world_with(&[sized("hostile", "large", 1500), sized("modest", "one", 1800)]).await;
    let config = config(json!([{"name": "things", "prefix": PREFIX, "entries": EXPAND, "max-growth-mib": 1}]));
    let ksr = world.ksr().config(&config).ready().await;
    wait_for_counts(&world, [1500, 0, 1800]).await;

    world.kube.create(&sized("hostile", "small", 1000)).await;
    wait_for_counts(&world, [0, 1000, 1800]).await;
    let problem = problem(&ksr, "large").await;
    assert_eq!((&problem["setting"], &problem["limit"]), (&json!("max-growth-mib"), &json!(1 << 20)));
    let explained = world.ksr().config(&config).args(&["explain", "things", "large", "-n", "hostile"]).run().await;
    assert!(explained.code == 1 && explained.stdout.contains("raise max-growth-mib"), "{}", explained.stdout);

    world.kube.delete(&sized("hostile", "small", 0)).await;
    wait_for_counts(&world, [1500, 0, 1800]).await;
    eventually_eq("no problem is left", async || ksr.reflector(REFLECTOR).await["problems"].clone(), json!([])).await;
    let records = async || world.store.count(&format!("{V1}owners/")).await;
    eventually_eq("each key has one owner record", records, 3300).await;
}

#[tokio::test]
async fn an_entry_over_its_size_takes_keys_from_the_largest_namespace() {
    let objects = [sized("hostile", "large", 900), sized("hostile", "small", 700), sized("modest", "one", 1000)];
    let world = world_with(&objects).await;
    let config = config(json!([{"name": "things", "prefix": PREFIX, "entries": EXPAND, "max-size-mib": 1}]));
    let ksr = world.ksr().config(&config).ready().await;
    wait_for_counts(&world, [0, 700, 1000]).await;
    assert_eq!(problem(&ksr, "large").await["setting"], "max-size-mib");

    // An object that fails has no size, so it is no longer over a limit.
    world.kube.patch(&sized("hostile", "large", 0), json!({"data": {"keys": "many"}})).await;
    let counts = async || {
        let status = ksr.reflector(REFLECTOR).await;
        json!([status["objects_over_limit"], status["problems"][0]["kind"]])
    };
    eventually_eq("it only fails", counts, json!([0, "not_stored"])).await;
}

#[tokio::test]
async fn an_entry_does_not_wait_for_anothers_expressions_and_readers_learn_which_is_behind() {
    const COSTLY: &str = "lists.range(int(object.data.keys)).all(a, lists.range(400).all(b, a + b >= 0))";
    let world = world_with(&[]).await;
    let entries =
        json!([{"name": "things", "prefix": PREFIX, "filter": COSTLY}, {"name": "plain", "prefix": "/plain/"}]);
    let ksr = world.ksr().config(&config(entries)).ready().await;
    // All the objects arrive at once. The costly entry needs far longer for them than this test may wait.
    ksr.pause();
    for number in 0..60 {
        world.kube.create(&sized("hostile", &format!("costly-{number}"), 1000)).await;
    }
    world.kube.create(&sized("modest", "last", 0)).await;
    ksr.resume();

    world.store.wait_for("/plain/modest/last").await;
    // The costly objects use up their budget, so each counts as not stored once it has been tried.
    let tried = ksr.reflector(REFLECTOR).await["not_stored"].as_u64().unwrap();
    assert!(tried < 30, "the plain entry waited for {tried} costly objects");
    world.store.wait_for(&format!("{V1}status/behind/custom/things")).await;
    assert!(world.store.get(&format!("{PREFIX}modest/last")).await.is_none());
    assert_eq!(ksr.reflector(REFLECTOR).await["behind"], true);
    assert!(ksr.metric(r#"ksr_lag_seconds{reflector="custom/things"}"#).await > 0.5);
    eventually_eq("the other is not", async || ksr.reflector("custom/plain").await["behind"].clone(), json!(false))
        .await;
}
