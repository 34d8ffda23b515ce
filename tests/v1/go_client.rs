//! Tests the Go example agent beside the Rust agent, and the Go module as a dependency of another module.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use harness::objects::{pod, with};
use harness::{GrpcProxy, Process, Relay, Tenant, V1, eventually, eventually_eq, repository, tool};
use serde_json::json;

use crate::support::*;

const SETTINGS: &str = "resources: {pods-by-node: true}\nannotations: [ballast]";
const BALLAST: usize = 100_000;

struct Scene {
    tenant: Tenant,
    /// Each agent is paired with the relay that it reads through.
    agents: Vec<(Process, Relay)>,
    live: BTreeSet<String>,
    deleted: BTreeSet<String>,
}

impl Scene {
    async fn change(&mut self, created: &[&str], deleted: &[&str]) {
        for name in created {
            let ballast = "x".repeat(if *name == "large" { BALLAST } else { 0 });
            let more = json!({"metadata": {"annotations": {"ballast": ballast}}, "spec": {"nodeName": "n1"}});
            self.tenant.kube.create(&with(pod(&self.tenant.namespace, name), more)).await;
            self.live.insert((*name).to_owned());
        }
        for name in deleted {
            self.tenant.kube.delete(&pod(&self.tenant.namespace, name)).await;
            self.deleted.extend(self.live.take(*name));
        }
    }

    /// Waits until every agent equals the cluster. No agent may have received a delete that did not happen.
    async fn catch_up(&self, after: &str) {
        for (number, (agent, _)) in self.agents.iter().enumerate() {
            let held = async || {
                assert!(!agent.has_exited(), "{}", agent.log());
                let mut names = BTreeSet::new();
                for (word, rest) in agent.log().lines().filter_map(|line| line.split_once(" \"tenant-")) {
                    let name = rest.split(['/', '"']).nth(1).unwrap().to_owned();
                    if word == "delete" {
                        assert!(
                            self.deleted.contains(&name) && names.remove(&name),
                            "agent {number} lost {name} after {after}"
                        );
                    } else {
                        names.insert(name);
                    }
                }
                names
            };
            eventually_eq(&format!("agent {number} equals the cluster after {after}"), held, self.live.clone()).await;
        }
    }

    async fn until_stored(&self) {
        let folder = format!("{V1}pods-by-node/n1/{}/", self.tenant.namespace);
        let stored = async || BTreeSet::from_iter(self.tenant.store.keys(&folder).await);
        eventually_eq("etcd has the changes", stored, self.live.clone()).await;
    }

    fn relays(&self) -> impl Iterator<Item = &Relay> {
        self.agents.iter().map(|(_, relay)| relay)
    }
}

#[tokio::test]
async fn the_go_agent_and_the_rust_one_end_equal_to_the_cluster_after_every_fault() {
    let (tenant, mut ksr) = reflected(SETTINGS).await;
    let mut scene = Scene { tenant, agents: Vec::new(), live: BTreeSet::new(), deleted: BTreeSet::new() };
    let rust = Path::new(KSR).with_file_name("examples/agent");
    let add_agents = async |scene: &mut Scene, port| {
        for program in [&tool("go-agent"), &rust] {
            let relay = Relay::to(port).await;
            scene.agents.push((Process::spawn(Command::new(program).args([&relay.endpoint(), "n1"])), relay));
        }
    };
    let port = scene.tenant.etcd.port;
    add_agents(&mut scene, port).await;
    scene.change(&["large", "a", "b", "c", "d", "e"], &[]).await;
    scene.catch_up("the start").await;
    scene.change(&["f"], &["a"]).await;
    scene.catch_up("ordinary changes").await;

    let proxy = GrpcProxy::to(&scene.tenant.etcd).await;
    add_agents(&mut scene, proxy.port).await;
    scene.catch_up("a start behind the proxy").await;
    let sent: Vec<_> = scene.relays().map(Relay::reply_bytes).collect();
    ksr.terminate().await;
    scene.change(&["g"], &["b"]).await;
    let mut ksr = start(&scene.tenant, SETTINGS).await;
    scene.catch_up("a hand-over").await;

    scene.relays().for_each(Relay::cut);
    scene.change(&["h"], &["c"]).await;
    scene.until_stored().await;
    scene.relays().for_each(Relay::repair);
    scene.catch_up("a disconnect").await;
    // The first two agents connect directly.
    assert!(scene.relays().zip(sent).take(2).all(|(relay, before)| relay.reply_bytes() - before < BALLAST));

    scene.relays().for_each(Relay::cut);
    scene.change(&["i"], &["d"]).await;
    scene.until_stored().await;
    scene.tenant.store.0.kv_client().compact(scene.tenant.store.revision().await, None).await.unwrap();
    scene.relays().for_each(Relay::repair);
    scene.catch_up("a compaction").await;

    scene.tenant.etcd.wipe();
    scene.change(&["j"], &["e"]).await;
    scene.tenant.etcd.start().await;
    scene.catch_up("a wipe").await;

    let backup = scene.tenant.etcd.back_up();
    scene.change(&["k"], &["f"]).await;
    scene.catch_up("a backup").await;
    ksr.terminate().await;
    let go_log = |scene: &Scene| scene.agents[0].0.log().matches("not complete").count();
    let stale_reports = go_log(&scene);
    scene.tenant.etcd.restore(&backup);
    scene.tenant.etcd.start().await;
    eventually("the Go agent distrusts the backup", async || go_log(&scene) > stale_reports).await;
    scene.change(&["l"], &["g"]).await;
    let _ksr = start(&scene.tenant, SETTINGS).await;
    scene.catch_up("a restore").await;
}

/// Returns the text of the first code block in `language` that contains `part`.
fn block<'a>(page: &'a str, language: &str, part: &str) -> &'a str {
    let blocks = page.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.into_iter().find(|block| block.contains(part)).unwrap()
}

#[test]
fn a_module_outside_the_checkout_builds_by_the_steps_in_the_docs() {
    let page = std::fs::read_to_string(repository().join("docs/agents.md")).unwrap();
    let folder = tempfile::TempDir::new().unwrap();
    std::fs::write(folder.path().join("main.go"), block(&page, "go", "func main")).unwrap();
    let steps = format!("cd \"$0\"\n{}", block(&page, "sh", "go mod"));
    let mut shell = Command::new(repository().join("scripts/go"));
    let output = shell.args(["sh", "-ec", &steps]).arg(folder.path()).env("CHECKOUT", repository()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(folder.path().join("agent").exists());
}
