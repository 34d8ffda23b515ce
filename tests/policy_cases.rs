//! Asks `ksr reach` about cases that are kept elsewhere, such as a conformance suite's:
//!
//!     KSR_POLICY_CASES=FOLDER scripts/test --test policy_cases -- --nocapture
//!
//! Each line of the folder's `*.jsonl` files has a `name`, the `items` or `objects` of an otherwise empty cluster, and
//! `probes`. A probe has `from` and `to`. It also has either the `allowed` that `ksr reach -o json` must give, or a
//! `protocol`, a `port` and whether that is `allowed`. The cases run under each ClusterNetworkPolicy CRD in `crds/*.yaml`
//! that has their fields.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, stream};
use harness::cases::items;
use harness::objects::{collection_path, object_path};
use harness::reqwest::Method;
use harness::{Kube, Launch, V1, World, eventually};
use serde_json::{Value, json};

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(all.filter(|path| path.extension().is_some_and(|each| each == extension)));
    files.sort();
    files
}

fn ksr(world: &World) -> Launch {
    world.ksr().config("firewall: {cluster-policies: true}").args(&["--schema", "v1", "--resources", "firewall"])
}

/// A namespace may be there already, and is left for later cases.
async fn set_namespace(kube: &Kube, namespace: &Value, labels: &Value) {
    let path = object_path(namespace);
    let Ok(mut found) = kube.send(Method::GET, &path, None).await else { return drop(kube.create(namespace).await) };
    found["metadata"]["labels"] = labels.clone();
    kube.send(Method::PUT, &path, Some(&found)).await.unwrap();
}

async fn replace_objects(kube: &Kube, old: &[Value], new: &[Value]) {
    for object in old.iter().filter(|object| !new.contains(object)) {
        match object["kind"].as_str() {
            Some("Namespace") => set_namespace(kube, object, &json!({})).await,
            _ => kube.delete(object).await,
        }
    }
    let (namespaces, others): (Vec<_>, Vec<_>) =
        new.iter().filter(|object| !old.contains(object)).partition(|object| object["kind"] == "Namespace");
    for namespace in namespaces {
        set_namespace(kube, namespace, &namespace["metadata"]["labels"]).await;
    }
    for object in others {
        kube.create(object).await;
    }
}

/// Returns the case's objects, or `None` if the CRD lacks one of their fields.
async fn objects_for(kube: &Kube, case: &Value, definition: &Value) -> Option<Vec<Value>> {
    let mut objects = [items(&case["items"]), items(&case["objects"])].concat();
    let version = items(&definition["spec"]["versions"]).iter().find(|version| version["storage"] == true)?;
    for policy in objects.iter_mut().filter(|object| object["kind"] == "ClusterNetworkPolicy") {
        policy["apiVersion"] = format!("policy.networking.k8s.io/{}", version["name"].as_str()?).into();
        let path = collection_path(policy) + "?dryRun=All&fieldValidation=Strict";
        match kube.send(Method::POST, &path, Some(policy)).await {
            Err(why) if why.contains("unknown field") => return None,
            outcome => assert!(outcome.as_ref().err().is_none_or(|why| why.starts_with("409")), "{outcome:?}"),
        }
    }
    Some(objects)
}

async fn check_probes(world: &World, case: &Value) {
    let mut by_ends = BTreeMap::<_, Vec<_>>::new();
    for probe in items(&case["probes"]) {
        by_ends.entry(["from", "to"].map(|end| probe[end].as_str().unwrap())).or_default().push(probe);
    }
    let check = async |([from, to], probes): ([&str; 2], Vec<&Value>)| {
        let ran = ksr(world).args(&["reach", from, to, "-o", "json"]).run().await;
        let allowed = &ran.json()["allowed"];
        assert_eq!(ran.code, i32::from(*allowed == json!({})));
        for probe in probes {
            let has_port = |range: &Value| (range[0].as_u64()..=range[1].as_u64()).contains(&probe["port"].as_u64());
            let verdict =
                probe["protocol"].as_str().map(|protocol| json!(items(&allowed[protocol]).iter().any(has_port)));
            assert_eq!(verdict.as_ref().unwrap_or(allowed), &probe["allowed"], "{}: {probe}", case["name"]);
        }
    };
    stream::iter(by_ends).for_each_concurrent(4, check).await;
}

#[tokio::test]
async fn every_probe_gives_its_expected_result() {
    let folder = PathBuf::from(std::env::var_os("KSR_POLICY_CASES").expect("set KSR_POLICY_CASES"));
    let text = String::from_iter(files(&folder, "jsonl").iter().map(|file| std::fs::read_to_string(file).unwrap()));
    let cases = Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let world = World::start(env!("CARGO_BIN_EXE_ksr")).await;
    let _ksr = ksr(&world).ready().await;
    // Under a later CRD, a case must give the same policies and peers as under the first, so its probes hold there too.
    let mut sets_by_case = BTreeMap::new();
    for file in files(&folder.join("crds"), "yaml") {
        let definition: Value = serde_saphyr::from_str(&std::fs::read_to_string(&file).unwrap()).unwrap();
        world.kube.define(&definition).await;
        let mut existing = Vec::new();
        let mut count = 0;
        for (number, case) in cases.iter().enumerate() {
            let Some(objects) = objects_for(&world.kube, case, &definition).await else { continue };
            replace_objects(&world.kube, &existing, &objects).await;
            existing = objects;
            eventually("etcd equals the cluster", async || ksr(&world).args(&["diff"]).run().await.code == 0).await;
            let sets = world.store.all(&format!("{V1}firewall/sets/")).await.into_iter();
            let sets = Vec::from_iter(sets.map(|(key, stored)| (key, stored.value().to_vec())));
            match sets_by_case.insert(number, sets) {
                Some(earlier) => assert!(earlier == sets_by_case[&number], "{} differs", case["name"]),
                None => {
                    check_probes(&world, case).await;
                    println!("ok {}", case["name"]);
                }
            }
            count += 1;
        }
        println!("{}: {count} of {} cases", file.display(), cases.len());
        replace_objects(&world.kube, &existing, &[]).await;
        world.kube.delete(&definition).await;
        eventually("the CRD is gone", async || {
            world.kube.send(Method::GET, &object_path(&definition), None).await.is_err()
        })
        .await;
    }
    assert!(!cases.is_empty() && sets_by_case.len() == cases.len(), "some cases fit no CRD");
    println!("{} probes agree", cases.iter().map(|case| items(&case["probes"]).len()).sum::<usize>());
}
