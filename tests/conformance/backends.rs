//! kube-proxy and `ksr backends` get the same services and slices, and must give the same answers.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use harness::objects::{node, with};
use harness::{World, eventually_within, reqwest};
use serde_json::{Value, json};

use crate::kube_proxy::{self, Answer, Answers};
use crate::network::{assert_is_own_namespace, run};
use crate::services::{NODE, random_service, random_slices};

const SERVICES: u8 = 240;
const NODE_ADDRESSES: [&str; 2] = ["192.0.2.10", "2001:db8::10"];
const ZONE: &str = "topology.kubernetes.io/zone";

fn answers(rows: &[Value]) -> Answers {
    let answer = |row: &Value| {
        let set = |field: &str| serde_json::from_value::<BTreeSet<String>>(row[field].clone()).unwrap();
        let backends = set("backends");
        let internal_backends = set("internal_backends");
        let affinity_seconds =
            row["affinity_seconds"].as_u64().filter(|_| backends.len() + internal_backends.len() > 0);
        let text = |field: &str| row[field].as_str().unwrap_or("node");
        let key = format!("{} {} {} {}", text("family"), text("address"), text("protocol").to_lowercase(), row["port"]);
        let refusal = row["refusal"].as_str().map(str::to_owned);
        (key, Answer { backends, internal_backends, refusal, affinity_seconds, source_ranges: set("source_ranges") })
    };
    rows.iter().map(answer).collect()
}

/// Waits until ksr and kube-proxy agree, and returns ksr's rows.
async fn until_both_agree(rows: impl AsyncFn() -> Value) -> Vec<Value> {
    let agree = async || {
        let rows = rows().await.as_array().cloned().unwrap_or_default();
        let ours = answers(&rows);
        let theirs = kube_proxy::answers();
        let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
        let differing: Vec<_> = keys.into_iter().filter(|key| ours.get(*key) != theirs.get(*key)).collect();
        let Some(key) = differing.first() else { return Ok(rows) };
        Err(format!(
            "{} differ; {key}:\n       ksr {:?}\nkube-proxy {:?}",
            differing.len(),
            ours.get(*key),
            theirs.get(*key)
        ))
    };
    let rows = eventually_within(Duration::from_secs(90), "ksr and kube-proxy agree", agree).await;
    let with_backends = rows.iter().filter(|row| row["backends"] != json!([])).count();
    println!("{} front ends agree, {with_backends} of them with back ends", rows.len());
    assert!(with_backends >= 1000);
    rows
}

async fn compare_health_checks(rows: &[Value]) {
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let checks: Vec<_> = rows.iter().filter(|row| !row["health_check"].is_null()).collect();
    assert!(checks.len() > 100);
    for row in checks {
        let host =
            if row["family"] == "IPv4" { NODE_ADDRESSES[0].to_owned() } else { format!("[{}]", NODE_ADDRESSES[1]) };
        let ask = async || {
            http.get(format!("http://{host}:{}/", row["health_check"]["port"])).send().await.ok()?.json().await.ok()
        };
        let count = async || ask().await.map_or(Value::Null, |reply: Value| reply["localEndpoints"].clone());
        harness::eventually_eq(
            &format!("the health check of {row} agrees"),
            count,
            row["health_check"]["local_endpoints"].clone(),
        )
        .await;
    }
}

#[tokio::test]
async fn every_front_end_has_the_back_ends_that_kube_proxy_gives_it() {
    assert_is_own_namespace();
    run(&format!("ip address add {} dev lo; ip address add {} dev lo", NODE_ADDRESSES[0], NODE_ADDRESSES[1]));
    let seed = std::env::var("KSR_SEED").map_or(1, |seed| seed.parse().unwrap());
    let world = World::start(crate::KSR).await;
    let mut random = fastrand::Rng::with_seed(seed);
    let addresses = NODE_ADDRESSES.map(|address| json!({"type": "InternalIP", "address": address}));
    let here = with(node(NODE), json!({"status": {"addresses": addresses}}));
    world.kube.create(&here).await;
    for number in 1..=SERVICES {
        let objects = [vec![random_service(&mut random, number)], random_slices(&mut random, number)].concat();
        join_all(objects.iter().map(|object| world.kube.create(object))).await;
    }
    let _ksr = world.ksr().args(&["--schema", "v1"]).ready().await;
    let _kube_proxy = kube_proxy::start(&world.api).await;
    world.kube.label(&here, ZONE, "a").await;
    let command = || world.ksr().args(&["backends", "--node", NODE, "-o", "json"]);
    compare_health_checks(&until_both_agree(async || command().run().await.json()).await).await;

    // The test now makes changes, which both programs apply incrementally.
    let watch = command().args(&["--watch"]).spawn();
    watch.wait_for_log("\n").await;
    world.kube.label(&here, ZONE, "b").await;
    for number in (1..=SERVICES).step_by(8) {
        let slices = random_slices(&mut random, number);
        let replace =
            |slice| world.kube.patch(slice, json!({"endpoints": slice["endpoints"], "ports": slice["ports"]}));
        join_all(slices[1..].iter().map(replace)).await;
        world.kube.delete(&slices[0]).await;
    }
    world.kube.delete(&random_service(&mut random, 2)).await;
    let last_line =
        async || watch.log().lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok()).unwrap();
    harness::eventually("the watch has the last change", async || {
        !last_line().await.to_string().contains("\"default/s2\"")
    })
    .await;
    until_both_agree(last_line).await;
}
