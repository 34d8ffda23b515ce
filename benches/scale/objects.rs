//! Generates the cluster's objects. Each object is computed from its index, so none has to be kept.

use std::net::Ipv4Addr;

use harness::objects::{self, with};
use serde_json::{Value, json};

const PODS_PER_NODE: usize = 30;
const PODS_PER_SERVICE: usize = 15;
const SERVICES_PER_NAMESPACE: usize = 10;
const SERVICES_PER_POLICY: usize = 5;
/// One policy in this many admits every pod of the cluster. The others admit the pods of their own namespace.
const POLICIES_PER_WIDE_ONE: usize = 20;
pub const CREATED: &str = "2025-01-06T09:30:00Z";

#[derive(Clone, Copy)]
pub struct Shape {
    pub pods: usize,
    pub nodes: usize,
}

impl Shape {
    pub fn new(pods: usize) -> Self {
        Self { pods, nodes: pods.div_ceil(PODS_PER_NODE) }
    }

    pub fn services(self) -> usize {
        self.pods.div_ceil(PODS_PER_SERVICE)
    }

    pub fn namespaces(self) -> usize {
        self.services().div_ceil(SERVICES_PER_NAMESPACE)
    }

    pub fn policies(self) -> usize {
        self.services().div_ceil(SERVICES_PER_POLICY)
    }

    /// Consecutive pods are on different nodes, as a scheduler would spread them. Each pass over the nodes starts at a
    /// different node. Otherwise the pods of every twentieth policy would all be on the same few nodes.
    pub fn node_of(self, pod: usize) -> usize {
        (pod + fastrand::Rng::with_seed((pod / self.nodes) as u64).usize(..self.nodes)) % self.nodes
    }

    /// Returns evenly spaced nodes, because neighbouring nodes hold the same services.
    pub fn sample_nodes(self, count: usize) -> Vec<usize> {
        (0..count).map(|position| position * self.nodes / count).collect()
    }

    pub fn place(self, pod: usize) -> Place {
        let service = pod / PODS_PER_SERVICE;
        let node = self.node_of(pod);
        Place {
            name: format!("{}-7d9f8b6c5d-{:05}", service_name(service), pod % PODS_PER_SERVICE),
            namespace: namespace_of(service),
            service: service_name(service),
            node: node_name(node),
            ip: address([10, 128, 0, 1], pod),
            host_ip: node_address(node),
            uid: uid("pod", pod),
        }
    }
}

/// This says where a pod is. Names sort in the same order as indexes.
pub struct Place {
    pub name: String,
    pub namespace: String,
    pub service: String,
    pub node: String,
    pub ip: String,
    pub host_ip: String,
    pub uid: String,
}

fn service_name(service: usize) -> String {
    format!("app-{service:05}")
}

pub fn namespace_name(namespace: usize) -> String {
    format!("team-{namespace:04}")
}

fn namespace_of(service: usize) -> String {
    namespace_name(service / SERVICES_PER_NAMESPACE)
}

pub fn node_name(node: usize) -> String {
    format!("node-{node:05}")
}

pub fn node_address(node: usize) -> String {
    address([10, 0, 0, 1], node)
}

pub fn cluster_ip(service: usize) -> String {
    address([10, 96, 1, 0], service)
}

pub fn address(first: [u8; 4], offset: usize) -> String {
    Ipv4Addr::from_bits(u32::from_be_bytes(first) + offset as u32).to_string()
}

pub fn uid(kind: &str, index: usize) -> String {
    let seed = kind.bytes().fold(0_u64, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let hex = format!("{:032x}", fastrand::Rng::with_seed((seed << 24) + index as u64).u128(..));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// Adds the fields that the API server would have set if it had created the object.
pub fn stored(object: Value, index: usize, rest: Value) -> Value {
    let metadata = json!({"uid": uid(object["kind"].as_str().unwrap(), index), "creationTimestamp": CREATED});
    with(with(object, json!({"metadata": metadata})), rest)
}

pub fn namespace(_: Shape, index: usize) -> Value {
    let name = namespace_name(index);
    let rest = json!({
        "metadata": {"labels": {"kubernetes.io/metadata.name": name, "environment": "production"}},
        "spec": {"finalizers": ["kubernetes"]},
        "status": {"phase": "Active"},
    });
    stored(objects::namespace(&name), index, rest)
}

pub fn node(_: Shape, index: usize) -> Value {
    let name = node_name(index);
    let id = uid("machine", index);
    let resources = json!({"cpu": "16", "memory": "64Gi", "ephemeral-storage": "200Gi", "pods": "110"});
    let condition = |(kind, status)| json!({"type": kind, "status": status, "lastHeartbeatTime": CREATED, "lastTransitionTime": CREATED});
    let conditions =
        [("MemoryPressure", "False"), ("DiskPressure", "False"), ("PIDPressure", "False"), ("Ready", "True")];
    let rest = json!({
        "metadata": {"labels": {
            "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
            "topology.kubernetes.io/zone": format!("zone-{}", index % 3),
        }},
        "spec": {"podCIDR": format!("{}/27", address([10, 128, 0, 0], index * 32)), "providerID": format!("metal://{id}")},
        "status": {
            "capacity": resources, "allocatable": resources, "conditions": conditions.map(condition),
            "addresses": [{"type": "InternalIP", "address": node_address(index)}, {"type": "Hostname", "address": name}],
            "nodeInfo": {
                "machineID": id.replace('-', ""), "systemUUID": id, "bootID": uid("boot", index),
                "kernelVersion": "6.8.0-51-generic", "osImage": "Ubuntu 24.04.1 LTS", "kubeletVersion": "v1.34.3",
                "containerRuntimeVersion": "containerd://2.0.2", "operatingSystem": "linux", "architecture": "amd64",
            },
        },
    });
    stored(objects::node(&name), index, rest)
}

pub fn service(_: Shape, index: usize) -> Value {
    let name = service_name(index);
    let ip = cluster_ip(index);
    let rest = json!({
        "metadata": {"labels": {"app": name}},
        "spec": {
            "type": "ClusterIP", "clusterIP": ip, "clusterIPs": [ip], "selector": {"app": name},
            "ipFamilies": ["IPv4"], "ipFamilyPolicy": "SingleStack", "sessionAffinity": "None",
            "ports": [{"name": "http", "port": 80, "targetPort": "http", "protocol": "TCP"}],
        },
    });
    stored(objects::service(&namespace_of(index), &name), index, rest)
}

/// Without these IPAddress objects, the API server would spend its startup creating one for each service.
pub fn ip_address(_: Shape, service: usize) -> Value {
    let object = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "IPAddress",
        "metadata": {"name": cluster_ip(service), "labels": {
            "ipaddress.kubernetes.io/ip-family": "IPv4", "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
        }},
    });
    let parent = json!({"resource": "services", "namespace": namespace_of(service), "name": service_name(service)});
    stored(object, service, json!({"spec": {"parentRef": parent}}))
}

pub fn endpoints(shape: Shape, index: usize) -> Value {
    let address = |pod: Place| {
        let target = json!({"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid});
        json!({"ip": pod.ip, "nodeName": pod.node, "targetRef": target})
    };
    let pods = index * PODS_PER_SERVICE..shape.pods.min((index + 1) * PODS_PER_SERVICE);
    let addresses: Vec<_> = pods.map(|pod| address(shape.place(pod))).collect();
    let subset = json!({"addresses": addresses, "ports": [{"name": "http", "port": 8080, "protocol": "TCP"}]});
    stored(objects::endpoints(&namespace_of(index), &service_name(index)), index, json!({"subsets": [subset]}))
}

pub fn policy(_: Shape, index: usize) -> Value {
    let service = index * SERVICES_PER_POLICY;
    let pods = match index % POLICIES_PER_WIDE_ONE {
        0 => json!({"namespaceSelector": {}}),
        _ => json!({"podSelector": {"matchLabels": {"tier": "backend"}}}),
    };
    let spec = json!({
        "podSelector": {"matchLabels": {"app": service_name(service)}},
        "policyTypes": ["Ingress"],
        "ingress": [{
            "ports": [{"port": 8080, "protocol": "TCP"}],
            "from": [pods, {"ipBlock": {"cidr": "10.0.0.0/16"}}],
        }],
    });
    stored(objects::policy(&namespace_of(service), &service_name(service)), index, json!({"spec": spec}))
}
