//! The agents in `examples/`, run as their first lines say.

use std::path::Path;
use std::process::Command;

use harness::objects::{pod, service, with};
use harness::{Process, eventually, repository, tool};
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

#[tokio::test]
async fn the_python_agent_follows_services_through_a_wipe() {
    let (mut tenant, _ksr) = reflected("").await;
    let generated = TempDir::new().unwrap();
    let mut protoc = Command::new(tool("protoc"));
    protoc.current_dir(repository()).args(["-I", "proto", "ksr/v1/common.proto", "ksr/v1/service.proto"]);
    assert!(protoc.arg("--python_out").arg(generated.path()).status().unwrap().success());
    let mut python = Command::new(tool("python"));
    python.env_clear().env("PYTHONPATH", generated.path()).arg(repository().join("examples/python/agent.py"));
    let agent = Process::spawn(python.arg(tenant.etcd.endpoint()));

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
    assert_eq!(agent.log().matches("delete").count(), 1);
}
