//! Tests who has an address: one of several pods, a service, or a node.

use harness::objects::{node, policy, service, with};
use harness::{World, free_port};
use serde_json::{Value, json};

use crate::support::*;

const ADDRESS: &str = "10.1.0.3";

/// `sandbox` is the minute at which the sandbox came up, or `None` if it is down.
fn status(address: &str, sandbox: Option<u8>, is_ready: bool) -> Value {
    let word = |holds: bool| if holds { "True" } else { "False" };
    let since = format!("2026-01-01T00:{:02}:00Z", sandbox.unwrap_or(59));
    json!({"podIP": address, "podIPs": [{"ip": address}], "conditions": [
        {"type": "PodReadyToStartContainers", "status": word(sandbox.is_some()), "lastTransitionTime": since},
        {"type": "Ready", "status": word(is_ready)},
    ]})
}

/// Returns the older pod `vault`, which admits nothing, and the younger pod `site`, which is open and has [`ADDRESS`].
async fn vault_and_site(world: &World) -> (Value, Value) {
    world.kube.create(&with(policy("shop", "vault"), json!({"spec": {"podSelector": app("vault")}}))).await;
    let pod = |id, address, minute| {
        with(running(id, "n1", &[address], 80), json!({"status": status(address, Some(minute), true)}))
    };
    let vault = world.kube.create(&pod("shop/vault", "10.1.0.2", 1)).await;
    let site = with(pod("shop/site", ADDRESS, 2), json!({"metadata": {"finalizers": ["example.com/keep"]}}));
    (vault, world.kube.create(&site).await)
}

async fn comes_to_belong_to(world: &World, pod: Value) -> Value {
    let ask = async || firewall(world).args(&["reach", "shop/web", ADDRESS, "TCP/80", "-o", "json"]).run().await.json();
    harness::eventually_eq("the address has passed", async || ask().await["to"]["pod"].clone(), pod).await;
    ask().await
}

#[tokio::test]
async fn after_a_node_restarts_an_address_is_the_pods_that_came_back_with_it() {
    let world = shop().await;
    let (vault, site) = vault_and_site(&world).await;
    let _ksr = firewall(&world).ready().await;
    assert_eq!(comes_to_belong_to(&world, json!("shop/site")).await["allowed"], json!({"TCP": [[80, 80]]}));

    // The pod that has the address may not report it yet.
    world.kube.set_status(&site, status(ADDRESS, None, false)).await;
    let verdict = comes_to_belong_to(&world, Value::Null).await;
    assert_eq!((&verdict["allowed"], &verdict["to"]["unconfirmed_pods"]), (&json!({}), &json!(["shop/site"])));
    world.kube.set_status(&vault, status(ADDRESS, Some(30), true)).await;
    assert_eq!(comes_to_belong_to(&world, json!("shop/vault")).await["allowed"], json!({}));
}

#[tokio::test]
async fn an_older_pod_does_not_get_the_access_of_a_younger_one_that_is_terminating() {
    let world = shop().await;
    let (vault, site) = vault_and_site(&world).await;
    let _ksr = firewall(&world).ready().await;
    world.kube.delete(&site).await;
    world.kube.set_status(&vault, status(ADDRESS, Some(30), false)).await;
    assert_eq!(comes_to_belong_to(&world, json!("shop/vault")).await["allowed"], json!({}));

    // Now the sandbox times favour one pod, and all other evidence favours the other.
    world.kube.set_status(&vault, status(ADDRESS, Some(1), true)).await;
    comes_to_belong_to(&world, Value::Null).await;
    let output = run(&world, "reach shop/web 10.1.0.3", 1).await.stdout;
    assert!(output.contains("10.1.0.3 is closed: it is shown by shop/site, shop/vault"), "{output}");
    assert!(run(&world, "reach shop/vault shop/web", 1).await.stderr.contains("is not known to have it"));
}

#[tokio::test]
async fn reach_gives_no_verdict_on_a_service_and_knows_a_pods_own_node() {
    let world = shop().await;
    let spec = json!({"type": "NodePort", "clusterIP": "10.96.0.77", "externalIPs": ["192.0.2.7"], "ports": [{"port": 5432, "nodePort": 30432}]});
    world.kube.create(&with(service("shop", "db"), json!({"spec": spec}))).await;
    for (name, address) in [("n1", "192.0.2.1"), ("n2", "192.0.2.2")] {
        let addresses = json!([{"type": "InternalIP", "address": address}]);
        world.kube.create(&with(node(name), json!({"status": {"addresses": addresses}}))).await;
    }
    let _ksr = firewall(&world).ready().await;
    let no_cluster = world.api.kubeconfig_for(json!({"token": "none"}), free_port());
    let from_etcd_alone =
        || firewall(&world).env("KSR_KUBECONFIG", &no_cluster).args(&["reach", "shop/cache", "10.96.0.77"]);

    for ends in ["10.96.0.77 TCP/5432", "10.96.0.77", "192.0.2.7 5432", "192.0.2.2 30432"] {
        let refusal = run(&world, &format!("reach shop/cache {ends}"), 2).await.stderr;
        assert!(refusal.contains("cannot tell") && refusal.contains("the service shop/db"), "{refusal}");
    }
    assert!(!run(&world, "reach shop/cache 192.0.2.7 80", 0).await.stdout.contains("cannot tell"));
    let partly = run(&world, "reach shop/cache 192.0.2.2 TCP -o json", 0).await.json();
    assert_eq!(partly["allowed"], json!({"TCP": [[1, 30431], [30433, 65535]]}));
    assert!(partly["caveats"].to_string().contains("cannot tell for TCP 30432"));
    assert!(run(&world, "reach 192.0.2.1 shop/db", 0).await.stdout.contains("its own node"));
    run(&world, "reach 192.0.2.2 shop/db", 1).await;
    assert!(from_etcd_alone().run().await.stdout.contains("cannot tell whether 10.96.0.77 is a service's address"));

    let _services = world.ksr().args(&["--schema", "v1", "--resources", "services"]).ready().await;
    harness::eventually("etcd has the service", async || from_etcd_alone().run().await.code == 2).await;
}
