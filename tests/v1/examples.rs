//! Tests the agents in `examples/`, run as their first lines say.

use std::path::Path;
use std::process::Command;

use harness::objects::{pod, service, with};
use harness::{Etcd, Process, Relay, Tenant, eventually, repository, tool};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

async fn says(agent: &Process, text: &str, times: usize) {
    eventually(&format!("the agent says {text:?}"), async || {
        assert!(!agent.has_exited(), "{}", agent.log());
        agent.log().matches(text).count() >= times
    })
    .await;
}

#[tokio::test]
async fn the_rust_agent_follows_its_node() {
    let (tenant, _ksr) = reflected("resources: {pods-by-node: true}").await;
    let program = Path::new(KSR).with_file_name("examples/agent");
    let agent = Process::spawn(Command::new(program).args([&tenant.etcd.endpoint(), "node-1"]));
    says(&agent, "Fresh", 1).await;
    let more = json!({"spec": {"nodeName": "node-1"}, "status": {"podIP": "10.1.0.5"}});
    let web = tenant.kube.create(&with(pod(&tenant.namespace, "web"), more)).await;
    says(&agent, &format!(r#"put "{}/web" at ["10.1.0.5"]"#, tenant.namespace), 1).await;
    tenant.kube.delete(&web).await;
    says(&agent, &format!(r#"delete "{}/web""#, tenant.namespace), 1).await;
}

fn python_agent(endpoints: &[String]) -> (Process, TempDir) {
    let generated = TempDir::new().unwrap();
    let mut protoc = Command::new(tool("protoc"));
    protoc.current_dir(repository()).args(["-I", "proto"]);
    protoc.args(["common", "service", "status"].map(|name| format!("ksr/v1/{name}.proto")));
    assert!(protoc.arg("--python_out").arg(generated.path()).status().unwrap().success());
    let mut python = Command::new(tool("python"));
    python.env_clear().env("PYTHONPATH", generated.path()).arg("-B").arg(repository().join("examples/python/agent.py"));
    (Process::spawn(python.args(endpoints)), generated)
}

#[tokio::test]
async fn the_python_agent_reads_no_object_again_for_a_delete_a_hand_over_or_a_reconnect() {
    const BALLAST: usize = 200_000;
    let (tenant, mut ksr) = reflected("annotations: [ballast]").await;
    let ballast = json!({"metadata": {"annotations": {"ballast": "x".repeat(BALLAST)}}});
    tenant.kube.create(&with(service(&tenant.namespace, "large"), ballast)).await;
    let web = tenant.kube.create(&service(&tenant.namespace, "web")).await;
    let relay = Relay::to(tenant.etcd.port).await;
    let (agent, _generated) = python_agent(&[relay.endpoint()]);
    says(&agent, "put", 2).await;
    let before = relay.reply_bytes();

    tenant.kube.delete(&web).await;
    says(&agent, "delete", 1).await;
    ksr.terminate().await;
    says(&agent, "stale: no reflector", 1).await;
    tenant.kube.create(&service(&tenant.namespace, "db")).await;
    let _ksr = start(&tenant, "annotations: [ballast]").await;
    says(&agent, "put", 3).await;
    relay.cut();
    says(&agent, "stale: disconnected", 1).await;
    tenant.kube.delete(&service(&tenant.namespace, "db")).await;
    relay.repair();
    says(&agent, "delete", 2).await;
    assert!(before > BALLAST && relay.reply_bytes() - before < BALLAST);
}

#[tokio::test]
async fn the_python_agent_follows_services_through_a_wipe() {
    let (mut tenant, _ksr) = reflected("").await;
    let (agent, _generated) = python_agent(&[tenant.etcd.endpoint()]);
    let mut services = Vec::new();
    for name in ["web", "db"] {
        let created = tenant.kube.create(&service(&tenant.namespace, name)).await;
        let address = created["spec"]["clusterIP"].as_str().unwrap();
        says(&agent, &format!("put '{}/{name}' at ['{address}']", tenant.namespace), 1).await;
        services.push(created);
    }
    tenant.etcd.wipe();
    says(&agent, "stale", 1).await;
    tenant.kube.delete(&services[1]).await;
    tenant.etcd.start().await;
    says(&agent, &format!("delete '{}/db'", tenant.namespace), 1).await;
    says(&agent, "fresh", 2).await;

    tenant.etcd.store().await.delete_prefix("/ksr/").await;
    tenant.kube.create(&service(&tenant.namespace, "cache")).await;
    says(&agent, "/cache", 1).await;
    tenant.kube.create(&service(&tenant.namespace, "queue")).await;
    says(&agent, "/queue", 1).await;
    eventually("it ends fresh", async || agent.log().rfind("fresh") > agent.log().rfind("stale")).await;
    assert_eq!(agent.log().matches("delete").count(), 1);
    assert!(!agent.log().contains("Task") && !agent.log().contains("Traceback"), "{}", agent.log());
}

#[tokio::test]
async fn the_python_agent_waits_for_heartbeats_in_a_restored_store() {
    let (mut tenant, mut ksr) = reflected("").await;
    let (agent, _generated) = python_agent(&[tenant.etcd.endpoint()]);
    says(&agent, "fresh", 1).await;
    let backup = tenant.etcd.back_up();
    tenant.kube.create(&service(&tenant.namespace, "web")).await;
    says(&agent, "/web", 1).await;
    ksr.terminate().await;
    let earlier = agent.log().matches("stale: incomplete").count();
    tenant.etcd.restore(&backup);
    tenant.etcd.start().await;
    says(&agent, "stale: incomplete", earlier + 1).await;
    tenant.kube.create(&service(&tenant.namespace, "db")).await;
    let _ksr = start(&tenant, "").await;
    says(&agent, "/db", 1).await;
    says(&agent, "fresh", 2).await;
    assert_eq!(agent.log().matches("delete").count(), 0);
}

#[tokio::test]
async fn the_python_agent_leaves_a_lagging_member() {
    let [first, second, third] = Etcd::cluster_with_follower().await;
    let relay = Relay::to(second.port).await;
    relay.cut();
    let tenant = Tenant::with_etcd(KSR, async { first }).await;
    let _ksr = start(&tenant, "").await;
    let (agent, _generated) = python_agent(&[third.endpoint(), relay.endpoint()]);
    says(&agent, "fresh", 1).await;
    relay.repair();
    third.lag(&[&tenant.etcd, &second]).await;
    tenant.kube.create(&service(&tenant.namespace, "web")).await;
    says(&agent, "/web", 1).await;
    says(&agent, "stale: behind", 1).await;
    says(&agent, "fresh", 2).await;
}
