//! Tests how a policy that is over a limit is refused and reported.

use harness::objects::{policy, with};
use harness::{V1, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::support::*;

/// Returns a policy that admits every pod to `shop/web`, by this many different selectors.
fn wide(selectors: usize) -> Value {
    let without = |number| json!({"matchExpressions": [{"key": format!("k{number}"), "operator": "DoesNotExist"}]});
    let peers: Vec<_> =
        (0..selectors).map(|each| json!({"namespaceSelector": {}, "podSelector": without(each)})).collect();
    let ingress = json!([{"from": peers, "ports": [{"port": 80}]}]);
    with(policy("shop", "wide"), json!({"spec": {"podSelector": app("web"), "ingress": ingress}}))
}

#[tokio::test]
async fn a_policy_over_a_limit_allows_nothing_and_every_report_names_it_with_its_cost_and_the_limit() {
    const SETTING: &str = "firewall.limits.broad-selectors";
    let world = shop().await;
    let replicas = [firewall(&world).ready().await, firewall(&world).ready().await];
    world.kube.create(&wide(1000)).await;

    becomes_allowed(&world, "shop/cache shop/web", json!({})).await;
    becomes_allowed(&world, "shop/web shop/db", json!({"TCP": [[5432, 5432]]})).await;
    assert_eq!(world.store.count(&format!("{V1}firewall/sets/peers/")).await, 1);
    for ksr in &replicas {
        ksr.wait_for_log("an object is over a limit").await;
        let log = ksr.log();
        let line = log.lines().find(|line| line.contains("over a limit")).unwrap();
        assert!(["shop/wide", "1000", "limit is 12", SETTING].iter().all(|part| line.contains(part)), "{line}");
        let facts = async || {
            let problem = &ksr.reflector("v1/firewall").await["problems"][0];
            json!(["kind", "object", "setting", "cost", "limit"].map(|field| &problem[field]))
        };
        eventually_eq("the status has it", facts, json!(["over_limit", "shop/wide", SETTING, 1000, 12])).await;
        let labels = format!(r#"{{object="shop/wide",reflector="v1/firewall",setting="{SETTING}"}}"#);
        assert_eq!(ksr.metric(&format!("ksr_over_limit_cost{labels}")).await, 1000.0);
        assert_eq!(ksr.metric(&format!("ksr_over_limit_allowed{labels}")).await, 12.0);
        assert_eq!(ksr.metric(r#"ksr_objects_over_limit{reflector="v1/firewall"}"#).await, 1.0);
    }
    let explained = run(&world, "explain networkpolicies wide -n shop", 0).await.stdout;
    assert!(explained.contains("it allows nothing: it brings the number of different selectors"), "{explained}");
    let explained = run(&world, "explain networkpolicies wide -n shop -o json", 0).await.json();
    assert_eq!(explained["reflectors"][0]["over_limit"], json!({"setting": SETTING, "cost": 1000, "limit": 12}));
    let previewed = firewall(&world).file("wide.json", wide(13).to_string());
    let previewed = previewed.args(&["preview", "-f", "wide.json", "-o", "json"]).run().await;
    assert_eq!((previewed.code, &previewed.json()["problems"][0]["kind"]), (1, &json!("over_limit")));
    let is_in_status =
        async || firewall(&world).args(&["status"]).run().await.stdout.contains("objects over a limit: 1");
    eventually("`ksr status` counts it", is_in_status).await;
    eventually_eq("ksr is healthy", async || firewall(&world).args(&["status"]).run().await.code, 0).await;
    let compared = run(&world, "diff -o json", 1).await.json();
    assert_eq!(compared["differences"], json!([]));
    assert!(compared["over_limit"][0].as_str().unwrap().contains("shop/wide is over a limit"), "{compared}");

    world.kube.patch(&wide(0), wide(12)).await;
    becomes_allowed(&world, "shop/cache shop/web", json!({"TCP": [[80, 80]]})).await;
    eventually_eq(
        "no problem is left",
        async || replicas[0].reflector("v1/firewall").await["problems"].clone(),
        json!([]),
    )
    .await;
}

#[tokio::test]
async fn a_limit_is_a_setting_and_a_restart_writes_no_member_again() {
    let world = shop().await;
    world.kube.create(&wide(3000)).await;
    let launch = || firewall(&world).config("firewall: {limits: {broad-selectors: 3000}}");
    let mut ksr = launch().ready().await;
    let prefix = format!("{V1}firewall/");
    assert_eq!(world.store.count(&format!("{prefix}sets/peers/")).await, 3 * 3000 + 1);

    let revisions = world.store.revisions(&prefix).await;
    ksr.terminate().await;
    launch().spawn().wait_for_state("v1/firewall", "synced").await;
    assert_eq!(world.store.revisions(&prefix).await, revisions);
}
