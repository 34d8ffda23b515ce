//! Lists the kinds that the cluster holds, and how many objects each has.

use serde_json::Value;

use crate::objects::{Shape, endpoints, namespace, node, policy, service};
use crate::pod::pod;

/// This describes a kind that the `contiv` schema reflects.
pub struct Kind {
    /// The API server stores the kind in this folder under `/registry/`.
    pub storage_folder: &'static str,
    pub contiv_folder: &'static str,
    pub path: &'static str,
    pub seeded: usize,
    /// The API server creates this many objects by itself.
    pub built_in: usize,
    pub make: fn(Shape, usize) -> Value,
}

impl Kind {
    pub fn count(&self) -> usize {
        self.seeded + self.built_in
    }
}

impl Shape {
    pub fn kinds(self) -> [Kind; 6] {
        let kind = |storage_folder, contiv_folder, path, seeded, built_in, make: fn(Shape, usize) -> Value| Kind {
            storage_folder,
            contiv_folder,
            path,
            seeded,
            built_in,
            make,
        };
        let services = self.services();
        let namespaces = self.namespaces();
        let policies = self.policies();
        [
            kind("namespaces", "namespace", "/api/v1/namespaces", namespaces, 4, namespace),
            kind("minions", "node", "/api/v1/nodes", self.nodes, 0, node),
            kind("services/specs", "service", "/api/v1/services", services, 1, service),
            kind("services/endpoints", "endpoints", "/api/v1/endpoints", services, 0, endpoints),
            kind("networkpolicies", "policy", "/apis/networking.k8s.io/v1/networkpolicies", policies, 0, policy),
            kind("pods", "pod", "/api/v1/pods", self.pods, 0, pod),
        ]
    }
}
