//! Runs Helm on the chart.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{ApiServer, repository, tool};

/// Runs a command such as `install blue`. Returns its output, or everything that it printed if it fails.
pub fn helm(command: &[&str], namespace: &str, values: &Value, api: Option<&ApiServer>) -> Result<String, String> {
    let home = TempDir::new().unwrap();
    std::fs::write(home.path().join("values.json"), values.to_string()).unwrap();
    let mut helm = Command::new(tool("helm"));
    helm.env_clear().env("HOME", home.path()).envs(api.map(|api| ("KUBECONFIG", api.kubeconfig())));
    helm.current_dir(home.path()).args(command).arg(repository().join("deploy/helm/ksr"));
    let output = helm.args(["--namespace", namespace, "--values", "values.json"]).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stdout) + &text(&output.stderr)) }
}
