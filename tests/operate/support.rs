//! Provides what these tests share.

use harness::etcd_client::PutOptions;
use harness::objects::namespaced;
use harness::{Ksr, Launch, Ran, Store, Tenant, free_port};
use serde_json::{Value, json};

pub const KSR: &str = env!("CARGO_BIN_EXE_ksr");

/// These settings turn on v1, and a custom reflector that stores each ConfigMap's `value` under its `key`.
pub const WITH_NOTES: &str = "
schemas: [v1]
custom:
  - {name: notes, resource: configmaps, prefix: /notes/, entries: '{object.data.key: object.data.value}'}
";

/// Unescaped, this text would clear a terminal in two ways, forge a line, and reverse the reading order.
pub const ESCAPES: &str = "\u{1b}[2J\u{9b}2J\r\nforged\u{202e}";

pub fn note(namespace: &str, name: &str, key: &str, value: &str) -> Value {
    namespaced("v1", "ConfigMap", namespace, name, json!({"data": {"key": key, "value": value}}))
}

/// Runs a command line, and expects an exit code. `--nocapture` shows what a user would see.
pub async fn run(launch: Launch, line: &str, code: i32) -> Ran {
    let ran = launch.args(&line.split(' ').collect::<Vec<_>>()).run().await;
    println!("$ ksr {line}\n{:.2500}{}", ran.stdout, ran.stderr);
    assert_eq!(ran.code, code, "the exit code of `ksr {line}`");
    ran
}

pub async fn leading(launch: Launch) -> Ksr {
    let ksr = launch.spawn();
    ksr.wait_until_leading().await;
    ksr
}

/// Leaves etcd equal to the cluster, with nothing running.
pub async fn sync_once(launch: Launch) {
    assert!(leading(launch).await.terminate().await.success());
}

/// Joins the election as contiv-ksr does, and returns the lease.
pub async fn lead_as_contiv_ksr(store: &Store) -> i64 {
    let mut client = store.0.clone();
    let lease = client.lease_grant(600, None).await.unwrap().id();
    client.put(format!("/contiv-ksr/election/{lease:x}"), "", Some(PutOptions::new().with_lease(lease))).await.unwrap();
    lease
}

/// Points ksr at a reserved loopback port where nothing listens.
pub fn without_etcd(launch: Launch) -> Launch {
    launch.env("KSR_ETCD_ENDPOINTS", format!("127.0.0.1:{}", free_port()))
}

pub fn without_cluster(tenant: &Tenant) -> Launch {
    tenant.ksr().env("KSR_KUBECONFIG", tenant.api.kubeconfig_for(json!({"token": "none"}), free_port()))
}

/// Returns each line with single spaces, so that the widths of columns do not matter.
pub fn rows(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Returns one field of each item of a list.
pub fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

#[track_caller]
pub fn assert_row(text: &str, row: &str) {
    assert!(rows(text).iter().any(|each| each == row), "{row:?} is not a row of:\n{text}");
}

/// Asserts that the text shows [`ESCAPES`] only in escaped form.
#[track_caller]
pub fn assert_defused(text: &str) {
    assert_has(text, "forged");
    assert!(!text.contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}']) && !text.contains("\nforged"), "{text:?}");
}
