//! Tests `ksr backends`. `scripts/conformance` compares the rules with kube-proxy.

use harness::Tenant;
use harness::objects::{endpoint_slice, service, with};
use serde_json::{Value, json};

use crate::support::*;

async fn create_web(tenant: &Tenant) -> (Value, Value) {
    let spec = json!({"spec": {"type": "NodePort", "externalTrafficPolicy": "Local"}});
    let slice = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": "web"}}, "ports": [{"name": "", "port": 8080}],
        "endpoints": [{"addresses": ["10.1.0.4"], "nodeName": "n1"}, {"addresses": ["10.1.0.5"], "nodeName": "n2"}],
    });
    let slice = tenant.kube.create(&with(endpoint_slice(&tenant.namespace, "web-1"), slice)).await;
    (tenant.kube.create(&with(service(&tenant.namespace, "web"), spec)).await, slice)
}

#[tokio::test]
async fn the_command_shows_a_row_for_each_front_end() {
    let tenant = Tenant::start(KSR).await;
    let (web, _) = create_web(&tenant).await;
    let id = format!("{}/web", tenant.namespace);
    let run = async |args: &[&str]| tenant.ksr().args(&["backends", "--node", "n1"]).args(args).run().await;
    let early = run(&[]).await;
    assert!(early.code == 2 && early.stderr.contains("not complete, for /ksr/v1/default/"), "{early:?}");

    let _ksr = start(&tenant, "").await;
    let ran = run(&[&id, "-o", "json"]).await;
    let short = |row: &Value| json!(["service", "address", "protocol", "port", "backends"].map(|field| &row[field]));
    let address = &web["spec"]["clusterIP"];
    let node_port = &web["spec"]["ports"][0]["nodePort"];
    let expected = [
        json!([id, address, "TCP", 80, ["10.1.0.4:8080", "10.1.0.5:8080"]]),
        json!([id, null, "TCP", node_port, ["10.1.0.4:8080"]]),
    ];
    assert_eq!(ran.json().as_array().unwrap().iter().map(short).collect::<Vec<_>>(), expected);
    assert!(ran.code == 0 && ran.stderr.contains("does not have the nodes"));
    assert!(run(&["web", "-n", &tenant.namespace]).await.stdout.contains(&format!("0.0.0.0:{node_port}/TCP")));
    let missing = run(&["web"]).await;
    assert!(missing.code == 1 && missing.stderr.contains("no service default/web"), "{missing:?}");
}

#[tokio::test]
async fn the_command_follows_changes() {
    let (tenant, _ksr) = reflected("resources: {nodes: true}").await;
    let command = tenant.ksr().args(&["backends", "--node", "n1", "--watch"]).spawn();
    let (web, slice) = create_web(&tenant).await;
    command.wait_for_log("10.1.0.4:8080,10.1.0.5:8080").await;
    let draining = json!({"addresses": ["10.1.0.5"], "conditions": {"ready": false, "terminating": true}});
    tenant.kube.patch(&slice, json!({"endpoints": [draining]})).await;
    command.wait_for_log("draining").await;
    command.wait_for_log("local; drop").await;
    tenant.kube.delete(&slice).await;
    command.wait_for_log("local; reject").await;
    tenant.kube.delete(&web).await;
    command.wait_for_log("(removed)").await;
}
