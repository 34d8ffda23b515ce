//! There is one test for each failure in `docs/guarantees.md`. The soak test measures how long each recovery takes.

mod api_server;
mod contents;
mod etcd;
mod etcd_security;
mod identity;
mod itself;
mod limits;
mod namespaces;
mod routes;
mod rude_api_server;
mod surroundings;
mod upgrade;

use harness::objects::{pod, with};
use harness::{CONTIV, Store, Tenant, eventually_eq};
use serde_json::{Value, json};

const KSR: &str = env!("CARGO_BIN_EXE_ksr");
const PODS: &str = "/vnf-agent/contiv-ksr/k8s/pod/";

/// These pods carry a step number in a label, so that a stored value shows which state it holds.
trait Pods {
    fn key(&self, name: &str) -> String;
    async fn add(&self, name: &str);
    async fn add_padded(&self, name: &str, bytes: usize);
    async fn step(&self, name: &str, step: u32);
    async fn remove(&self, name: &str);
    async fn arrives(&self, name: &str, step: u32);
    async fn holds_exactly(&self, names: &[&str]);
}

impl Pods for Tenant {
    fn key(&self, name: &str) -> String {
        key("pod", &self.namespace, name)
    }

    async fn add(&self, name: &str) {
        self.add_padded(name, 0).await;
    }

    async fn add_padded(&self, name: &str, bytes: usize) {
        let metadata = json!({"labels": {"step": "0"}, "annotations": {"contivpp.io/pad": "x".repeat(bytes)}});
        self.kube.create(&with(pod(&self.namespace, name), json!({"metadata": metadata}))).await;
    }

    async fn step(&self, name: &str, step: u32) {
        self.kube.label(&pod(&self.namespace, name), "step", &step.to_string()).await;
    }

    async fn remove(&self, name: &str) {
        self.kube.delete(&pod(&self.namespace, name)).await;
    }

    async fn arrives(&self, name: &str, step: u32) {
        self.store.wait_for_field(&self.key(name), "/labels/step", step.to_string()).await;
    }

    async fn holds_exactly(&self, names: &[&str]) {
        let mut keys: Vec<_> = names.iter().map(|name| self.key(name)[PODS.len()..].to_owned()).collect();
        keys.sort();
        eventually_eq("etcd holds exactly the pods", async || self.store.keys(PODS).await, keys).await;
    }
}

fn key(folder: &str, namespace: &str, name: &str) -> String {
    format!("{CONTIV}k8s/{folder}/{name}/namespace/{namespace}")
}

/// Returns the steps that a key has held, with "gone" for a delete.
async fn steps(store: &Store, key: &str) -> Vec<String> {
    let step = |value: Value| value["labels"]["step"].as_str().unwrap_or("junk").to_owned();
    store.history(key).await.into_iter().map(|value| value.map_or("gone".to_owned(), step)).collect()
}
