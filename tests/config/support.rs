//! Runs ksr against loopback ports where nothing listens, so that no default address is ever dialled.

use harness::{Ksr, Launch, eventually, free_port};
use serde_json::Value;

pub fn unused_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

/// Returns a kubeconfig in which each context has a cluster at the given address. The first context is the current one.
pub fn kubeconfig(contexts: &[(&str, &str)], user: &str) -> String {
    let list = |entry: fn(&str, &str) -> String| -> String {
        contexts.iter().map(|(name, address)| format!("- name: {name}\n  {}\n", entry(name, address))).collect()
    };
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: {}\nclusters:\n{}contexts:\n{}users:\n- name: me\n  user:\n    {user}\n",
        contexts[0].0,
        list(|_, address| format!("cluster: {{server: \"http://{address}\"}}")),
        list(|name, _| format!("context: {{cluster: {name}, user: me}}")),
    )
}

pub fn without_cluster() -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_ksr"))
}

pub fn ksr() -> Launch {
    without_cluster().file("cluster", kubeconfig(&[("a", &unused_address())], "token: t")).env("KUBECONFIG", "cluster")
}

pub async fn first_status(ksr: &Ksr) -> Value {
    eventually("ksr has a status", async || ksr.status().await["reflectors"][0].is_object()).await;
    ksr.status().await
}

pub async fn status_of(launch: Launch) -> Value {
    first_status(&launch.spawn()).await
}

pub async fn etcd_of(launch: Launch) -> Value {
    status_of(launch).await["etcd"]["address"].clone()
}

/// Asserts that ksr exits with one line that has all the `words`, and returns that line.
pub async fn refused(launch: Launch, words: &[&str]) -> String {
    let ran = launch.run().await;
    assert_eq!((ran.code, ran.stdout.as_str(), ran.stderr.lines().count()), (2, "", 1), "{ran:?}");
    for word in words {
        assert!(ran.stderr.contains(word), "{word:?} is not in: {}", ran.stderr);
    }
    ran.stderr
}
