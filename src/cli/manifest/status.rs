//! Adds what the scheduler and the kubelets would, so that objects from a file have addresses.

use ipnet::Ipv6Net;
use serde_json::{Value, json};

use super::object::Manifest;

impl Manifest {
    pub fn has_status(&self) -> bool {
        self.object["status"].as_object().is_some_and(|status| !status.is_empty())
    }

    /// Lets a pod run on a node with these addresses, unless its manifest says otherwise.
    pub fn start_pod(&mut self, node: &str, addresses: &[String]) {
        if !self.has_status() {
            let addresses = Vec::from_iter(addresses.iter().map(|address| json!({"ip": address})));
            self.object["status"] = json!({"phase": "Running", "podIPs": addresses});
        }
        if let Some(spec) = self.object["spec"].as_object_mut().filter(|spec| !spec.contains_key("nodeName")) {
            spec.insert("nodeName".to_owned(), node.into());
        }
    }

    pub fn start_node(&mut self, addresses: impl Iterator<Item = std::net::IpAddr>) {
        let addresses = Vec::from_iter(addresses.map(|address| json!({"type": "InternalIP", "address": address})));
        self.object["status"] = json!({"addresses": addresses});
    }

    pub fn has_ipv6_range(&self) -> bool {
        has_ipv6_range(&self.object["spec"])
    }
}

fn has_ipv6_range(value: &Value) -> bool {
    match value {
        Value::String(text) => text.parse::<Ipv6Net>().is_ok(),
        Value::Array(items) => items.iter().any(has_ipv6_range),
        Value::Object(fields) => fields.values().any(has_ipv6_range),
        _ => false,
    }
}
