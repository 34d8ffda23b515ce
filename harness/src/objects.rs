//! Builds the smallest object of each kind that the API server accepts, and finds an object's URL.

use serde_json::{Value, json};

pub fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

pub fn node(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
}

pub fn pod(namespace: &str, name: &str) -> Value {
    namespaced("v1", "Pod", namespace, name, json!({"spec": {"containers": [{"name": "app", "image": "app"}]}}))
}

pub fn service(namespace: &str, name: &str) -> Value {
    namespaced("v1", "Service", namespace, name, json!({"spec": {"ports": [{"port": 80}]}}))
}

pub fn endpoints(namespace: &str, name: &str) -> Value {
    namespaced("v1", "Endpoints", namespace, name, json!({}))
}

pub fn endpoint_slice(namespace: &str, name: &str) -> Value {
    namespaced("discovery.k8s.io/v1", "EndpointSlice", namespace, name, json!({"addressType": "IPv4", "endpoints": []}))
}

pub fn policy(namespace: &str, name: &str) -> Value {
    namespaced("networking.k8s.io/v1", "NetworkPolicy", namespace, name, json!({"spec": {"podSelector": {}}}))
}

pub fn cluster_policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": name}, "spec": spec})
}

/// Returns a definition of a kind in the group of ClusterNetworkPolicy, which takes any fields. The first version is stored.
pub fn policy_definition(kind: &str, versions: &[&str]) -> Value {
    let group = "policy.networking.k8s.io";
    let plural = kind.to_lowercase().replace("policy", "policies");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        |name: &&str| json!({"name": name, "served": true, "storage": *name == versions[0], "schema": schema});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
        "spec": {
            "group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural},
            "versions": Vec::from_iter(versions.iter().map(version)),
        },
    })
}

pub fn namespaced(api_version: &str, kind: &str, namespace: &str, name: &str, rest: Value) -> Value {
    with(json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}}), rest)
}

/// Returns `object` with `more` merged into it.
pub fn with(object: Value, more: Value) -> Value {
    match (object, more) {
        (Value::Object(mut object), Value::Object(more)) => {
            for (name, value) in more {
                let merged = with(object.remove(&name).unwrap_or_default(), value);
                object.insert(name, merged);
            }
            object.into()
        }
        (_, more) => more,
    }
}

/// Returns `namespace/name`, or `name` if the object has no namespace.
pub fn id(object: &Value) -> String {
    let parts: Vec<_> = ["namespace", "name"].iter().filter_map(|part| object["metadata"][part].as_str()).collect();
    parts.join("/")
}

pub fn collection_path(object: &Value) -> String {
    let version = object["apiVersion"].as_str().unwrap();
    let kind = object["kind"].as_str().unwrap().to_lowercase();
    let plural = match kind.strip_suffix("cy") {
        Some(stem) => format!("{stem}cies"),
        None => format!("{}s", kind.trim_end_matches('s')),
    };
    let namespace =
        object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    format!("/{}/{version}{namespace}/{plural}", if version.contains('/') { "apis" } else { "api" })
}

pub fn object_path(object: &Value) -> String {
    format!("{}/{}", collection_path(object), object["metadata"]["name"].as_str().unwrap())
}
