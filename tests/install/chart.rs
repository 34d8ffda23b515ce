//! Runs Helm on the chart.

use std::process::Command;

use harness::{ApiServer, helm};
use serde_json::Value;

/// The name differs from the plain manifests' names, so that a name hard-coded in a template is noticed.
pub const RELEASE: &str = "blue";
pub const NAME: &str = "blue-ksr";

/// Returns the command's output, or everything that it printed if it fails.
pub fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stdout) + &text(&output.stderr)) }
}

pub fn render(namespace: &str, values: &Value) -> Result<Vec<Value>, String> {
    helm(&["template", RELEASE], namespace, values, None).map(|yaml| serde_saphyr::from_multiple(&yaml).unwrap())
}

/// Installs the chart, and returns the release's notes.
pub fn install(api: &ApiServer, namespace: &str, values: &Value) -> String {
    helm(&["install", RELEASE], namespace, values, Some(api)).unwrap()
}

pub fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {kind} called {name}"))
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}
