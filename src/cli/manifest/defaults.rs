//! Fills in the defaults that the API server would set. Fields that the server allocates, such as a cluster IP or a
//! node port, stay empty.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

/// Normalizes a Secret's data. The API server accepts base64 that is wrapped into lines, and reads a null as empty.
pub fn before_validation(kind: &str, object: &mut Value) {
    let data = object.get_mut("data").filter(|_| kind == "Secret").and_then(Value::as_object_mut);
    for value in data.into_iter().flat_map(|data| data.values_mut()) {
        match value {
            Value::String(text) => text.retain(|char| !matches!(char, '\r' | '\n')),
            Value::Null => *value = "".into(),
            _ => {}
        }
    }
}

/// Fills in the defaults. `kind` must be a built-in Kubernetes kind, and the object's fields must have the right types.
pub fn fill_in(kind: &str, object: &mut Value) {
    match kind {
        "Endpoints" => items(object, "subsets").for_each(default_protocols),
        "EndpointSlice" => {
            default_protocols(object);
            items(object, "ports").for_each(|port| default(port, "name", ""));
        }
        "Namespace" => {
            object["metadata"]["labels"]["kubernetes.io/metadata.name"] = object["metadata"]["name"].clone();
            default(&mut object["spec"], "finalizers", json!(["kubernetes"]));
            default(&mut object["status"], "phase", "Active");
        }
        "NetworkPolicy" => network_policy(&mut object["spec"]),
        "Node" => list_and_first(&mut object["spec"], "podCIDRs", "podCIDR"),
        "Pod" => {
            pod(&mut object["spec"]);
            default(&mut object["status"], "phase", "Pending");
        }
        "Secret" => secret(object),
        "Service" => service(&mut object["spec"]),
        _ => {}
    }
}

fn network_policy(spec: &mut Value) {
    default(spec, "podSelector", json!({}));
    let types = if is_empty(&spec["egress"]) { json!(["Ingress"]) } else { json!(["Ingress", "Egress"]) };
    default(spec, "policyTypes", types);
    for direction in ["ingress", "egress"] {
        items(spec, direction).for_each(default_protocols);
    }
}

fn pod(spec: &mut Value) {
    default(spec, "dnsPolicy", "ClusterFirst");
    default(spec, "enableServiceLinks", true);
    default(spec, "restartPolicy", "Always");
    default(spec, "schedulerName", "default-scheduler");
    default(spec, "securityContext", json!({}));
    default(spec, "terminationGracePeriodSeconds", 30);
    if let Some(account) = spec.get("serviceAccount").cloned() {
        default(spec, "serviceAccountName", account);
    }
    let is_on_host_network = spec["hostNetwork"] == true;
    for containers in ["containers", "initContainers"] {
        for container in items(spec, containers) {
            default_protocols(container);
            for port in items(container, "ports").filter(|_| is_on_host_network) {
                default_port(port, "hostPort", "containerPort");
            }
        }
    }
}

fn secret(object: &mut Value) {
    default(object, "type", "Opaque");
    if let Some(Value::Object(texts)) = object.as_object_mut().and_then(|fields| fields.remove("stringData")) {
        for (name, text) in texts {
            object["data"][name] = BASE64_STANDARD.encode(text.as_str().unwrap_or_default()).into();
        }
    }
}

fn service(spec: &mut Value) {
    default(spec, "type", "ClusterIP");
    default(spec, "sessionAffinity", "None");
    if spec["sessionAffinity"] == "ClientIP" {
        default(&mut spec["sessionAffinityConfig"]["clientIP"], "timeoutSeconds", 10_800);
    } else if let Some(fields) = spec.as_object_mut() {
        fields.remove("sessionAffinityConfig");
    }
    default_protocols(spec);
    items(spec, "ports").for_each(|port| default_port(port, "targetPort", "port"));
    if spec["type"] == "ExternalName" {
        return;
    }
    default(spec, "internalTrafficPolicy", "Cluster");
    if spec["type"] != "ClusterIP" || !is_empty(&spec["externalIPs"]) {
        default(spec, "externalTrafficPolicy", "Cluster");
    }
    if spec["type"] == "LoadBalancer" {
        default(spec, "allocateLoadBalancerNodePorts", true);
    }
    list_and_first(spec, "clusterIPs", "clusterIP");
    if spec["clusterIP"] == "None" && is_empty(&spec["selector"]) {
        default(spec, "ipFamilyPolicy", "RequireDualStack");
    }
    default(spec, "ipFamilyPolicy", "SingleStack");
    // If the service has no address, its families are those of the cluster, which only the API server knows.
    let addresses = items(spec, "clusterIPs").filter_map(|address| address.as_str()?.parse::<IpAddr>().ok());
    let families: Vec<_> = addresses.map(|address| if address.is_ipv4() { "IPv4" } else { "IPv6" }).collect();
    if !families.is_empty() {
        default(spec, "ipFamilies", families);
    }
}

/// Fills in a dual-stack list from the older field that holds its first item, or that field from the list.
fn list_and_first(parent: &mut Value, list: &str, first: &str) {
    if !is_empty(&parent[first]) {
        default(parent, list, json!([parent[first]]));
    } else if !is_empty(&parent[list]) {
        parent[first] = parent[list][0].clone();
    }
}

fn default_protocols(parent: &mut Value) {
    items(parent, "ports").for_each(|port| default(port, "protocol", "TCP"));
}

fn default_port(port: &mut Value, field: &str, source: &str) {
    if is_empty(&port[field]) || port[field] == 0 {
        port[field] = port[source].clone();
    }
}

fn default(parent: &mut Value, field: &str, value: impl Into<Value>) {
    if is_empty(&parent[field]) {
        parent[field] = value.into();
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == "" || *value == json!([]) || *value == json!({})
}

fn items<'a>(parent: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
}
