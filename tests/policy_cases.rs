//! Asks `ksr reach` about the cases in a file that is kept elsewhere, such as another analyser's:
//!
//!     KSR_POLICY_CASES=FILE scripts/test --test policy_cases
//!
//! Each line is a JSON object with a `name`, the `items` of an otherwise empty cluster, and `probes`. A probe has
//! `from`, `to`, and the `allowed` that `ksr reach -o json` must give.

use harness::objects::object_path;
use harness::reqwest::Method;
use harness::{Kube, World, eventually};
use serde_json::{Value, json};

/// A namespace may be there already, and is left for later cases.
async fn set_namespace(kube: &Kube, namespace: &Value, labels: &Value) {
    let path = object_path(namespace);
    let Ok(mut found) = kube.send(Method::GET, &path, None).await else { return drop(kube.create(namespace).await) };
    found["metadata"]["labels"] = labels.clone();
    kube.send(Method::PUT, &path, Some(&found)).await.unwrap();
}

#[tokio::test]
async fn every_probe_gives_its_expected_result() {
    let cases = std::fs::read_to_string(std::env::var("KSR_POLICY_CASES").expect("set KSR_POLICY_CASES")).unwrap();
    let world = World::start(env!("CARGO_BIN_EXE_ksr")).await;
    let ksr = || world.ksr().args(&["--schema", "v1", "--resources", "firewall"]);
    let _ksr = ksr().ready().await;
    let mut probes = 0;
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let (namespaces, others): (Vec<_>, Vec<_>) =
            case["items"].as_array().unwrap().iter().partition(|item| item["kind"] == "Namespace");
        for namespace in &namespaces {
            set_namespace(&world.kube, namespace, &namespace["metadata"]["labels"]).await;
        }
        for item in &others {
            world.kube.create(item).await;
        }
        eventually("etcd equals the cluster", async || ksr().args(&["diff"]).run().await.code == 0).await;
        for probe in case["probes"].as_array().unwrap() {
            let [from, to] = ["from", "to"].map(|end| probe[end].as_str().unwrap());
            let ran = ksr().args(&["reach", from, to, "-o", "json"]).run().await;
            let expected = (&probe["allowed"], i32::from(probe["allowed"] == json!({})));
            assert_eq!((&ran.json()["allowed"], ran.code), expected, "{}: from {from} to {to}", case["name"]);
            probes += 1;
        }
        for item in others {
            world.kube.delete(item).await;
        }
        for namespace in namespaces {
            set_namespace(&world.kube, namespace, &json!({})).await;
        }
    }
    assert!(probes > 0);
    println!("{probes} probes agree");
}
