//! Provides the objects and waits that these tests share.

use std::collections::BTreeMap;

use harness::objects::{namespaced, object_path, pod, with};
use harness::reqwest::Method;
use harness::{Ksr, Kube, Launch, Store, Tenant, eventually, eventually_eq};
use serde_json::{Value, json};

pub const KSR: &str = env!("CARGO_BIN_EXE_ksr");
/// These are the name of the reflector that [`reflect`] defines, and the prefix of its markers.
pub const REFLECTOR: &str = "custom/things";
pub const MARKERS: &str = "/ksr/v1/default/status/custom/things/";
pub const PREFIX: &str = "/things/";

/// Returns a ksr with one custom reflector. `more` holds further fields of the reflector's entry.
pub fn reflect(tenant: &Tenant, resource: &str, more: Value) -> Launch {
    let entry = with(json!({"name": "things", "resource": resource, "prefix": PREFIX}), more);
    tenant.ksr_with(&format!("schemas: []\ncustom: [{entry}]"))
}

pub fn config_map(tenant: &Tenant, name: &str, data: Value) -> Value {
    namespaced("v1", "ConfigMap", &tenant.namespace, name, json!({"data": data}))
}

/// Returns a namespaced CRD that accepts any fields. It serves and stores the last of `versions`.
pub fn definition(group: &str, kind: &str, versions: &[&str]) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name: &&str| {
        let is_last = Some(name) == versions.last();
        json!({"name": name, "served": is_last, "storage": is_last, "schema": schema})
    };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": versions.iter().map(version).collect::<Vec<_>>(),
        },
    })
}

pub async fn install(kube: &Kube, definition: &Value) {
    kube.create(definition).await;
    let spec = &definition["spec"];
    let [group, version, plural] =
        [&spec["group"], &spec["versions"][0]["name"], &spec["names"]["plural"]].map(|text| text.as_str().unwrap());
    let path = format!("/apis/{group}/{version}/{plural}");
    eventually("the resource is served", async || kube.send(Method::GET, &path, None).await.is_ok()).await;
}

/// Returns a pod of the Service `app`, with a port named http.
pub fn ready_pod(app: &str, name: &str, address: &str) -> Value {
    let containers = json!([{"name": "app", "image": "app", "ports": [{"name": "http", "containerPort": 8080}]}]);
    let more = json!({
        "metadata": {"labels": {"app": app}},
        "spec": {"nodeName": "node-1", "hostname": name, "subdomain": app, "containers": containers},
        "status": {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]},
    });
    with(pod("default", name), more)
}

pub async fn uninstall(kube: &Kube, definition: &Value) {
    kube.delete(definition).await;
    let path = object_path(definition);
    eventually("the definition is gone", async || kube.send(Method::GET, &path, None).await.is_err()).await;
}

/// Returns the keys under a prefix, with the prefix removed, and their values.
pub async fn texts(store: &Store, prefix: &str) -> Value {
    let all = store.all(prefix).await;
    let texts: BTreeMap<_, _> = all.iter().map(|(key, kv)| (&key[prefix.len()..], kv.value_str().unwrap())).collect();
    json!(texts)
}

pub async fn wait_for_texts(store: &Store, expected: Value) {
    eventually_eq("the values are right", async || texts(store, PREFIX).await, expected).await;
}

pub async fn wait_for_keys(store: &Store, prefix: &str, expected: &[&str]) {
    eventually_eq("the keys are right", async || store.keys(prefix).await, expected).await;
}

/// Waits until `/status` reports a problem with the object of that name, and returns the problem.
pub async fn problem(ksr: &Ksr, name: &str) -> Value {
    let find = async || {
        let status = ksr.reflector(REFLECTOR).await;
        let is_it = |problem: &&Value| problem["object"].as_str().unwrap().ends_with(&format!("/{name}"));
        status["problems"].as_array()?.iter().find(is_it).cloned()
    };
    eventually(&format!("{name} is reported"), async || find().await.is_some()).await;
    find().await.unwrap()
}

#[track_caller]
pub fn assert_says(text: &Value, part: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(part)), "{part:?} is not in {text}");
}
