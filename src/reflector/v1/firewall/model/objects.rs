//! Makes random objects.

use std::any::Any;
use std::net::IpAddr;

use fastrand::Rng;
use serde_json::{Value, from_value, json};

use crate::messages::v1::Protocol;
use crate::source::{Json, slim};

/// These are the ids of the pods, the namespaces, the policies, the nodes and the cluster-wide policies.
pub const IDS: [&[&str]; 5] =
    [&["a/p", "a/q", "a/r", "b/p", "b/q"], &["a", "b"], &["a/x", "a/y", "a/z", "b/x"], &["n1", "n2"], &["c", "d", "e"]];
/// There are few addresses, so that pods often report the same one. The last two are outside the cluster.
const ADDRESSES: [&str; 8] =
    ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.1.1", "fd00::1", "fd00::2", "192.0.2.1", "2001:db8::1"];
pub const PORTS: [(Protocol, u16); 5] =
    [(Protocol::Tcp, 80), (Protocol::Tcp, 81), (Protocol::Tcp, 90), (Protocol::Udp, 80), (Protocol::Sctp, 81)];

pub fn addresses() -> impl Iterator<Item = IpAddr> {
    ADDRESSES.iter().map(|address| address.parse().unwrap())
}

/// Returns a position in [`IDS`].
pub fn random_resource(random: &mut Rng, has_cluster_policies: bool) -> usize {
    [0, 0, 0, 1, 2, 2, 1, 3, 4, 4, 4][random.usize(..if has_cluster_policies { 11 } else { 6 })]
}

fn pick(random: &mut Rng, choices: Value) -> Value {
    random.choice(choices.as_array().unwrap()).unwrap().clone()
}

fn some(random: &mut Rng, most: usize, make: fn(&mut Rng) -> Value) -> Value {
    (0..random.usize(..=most)).map(|_| make(random)).collect()
}

fn labels(random: &mut Rng) -> Value {
    pick(random, json!([{}, {"k": "1"}, {"k": "2"}, {"k": "1", "l": "1"}, {"l": "2", "unseen": "1"}]))
}

fn selector(random: &mut Rng) -> Value {
    let requirement = |random: &mut Rng| {
        let (key, values) = match random.u8(..5) {
            0 => (json!("kubernetes.io/metadata.name"), pick(random, json!([["a"], ["b"]]))),
            _ => (pick(random, json!(["k", "l"])), pick(random, json!([["1"], ["2", "1"]]))),
        };
        let operator = if random.u8(..20) == 0 {
            json!("Near")
        } else {
            pick(random, json!(["In", "NotIn", "Exists", "DoesNotExist"]))
        };
        json!({"key": key, "operator": operator, "values": values})
    };
    json!({"matchLabels": pick(random, json!([{}, {}, {}, {"k": "1"}])), "matchExpressions": some(random, 1, requirement)})
}

fn peer(random: &mut Rng) -> Value {
    let blocks = json!([
        {"cidr": "10.0.0.0/23", "except": ["10.0.0.2/32", "10.0.1.0/24"]}, {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/31"]},
        {"cidr": "fd00::/64"}, {"cidr": "::/0", "except": ["fd00::2/128"]}, {"cidr": "10.0.0.0/8", "except": ["junk"]},
    ]);
    match random.u8(..13) {
        0 => json!({}),
        1..4 => json!({"ipBlock": pick(random, blocks)}),
        4..7 => json!({"podSelector": selector(random)}),
        7..10 => json!({"namespaceSelector": selector(random)}),
        _ => json!({"podSelector": selector(random), "namespaceSelector": selector(random)}),
    }
}

fn port(random: &mut Rng) -> Value {
    let mut port = pick(
        random,
        json!([{}, {"port": 80}, {"port": 81, "endPort": 90}, {"port": "http"}, {"port": "http"}, {"port": "dns"}]),
    );
    port["protocol"] = pick(random, json!(["TCP", "TCP", "TCP", "TCP", "UDP", "UDP", "SCTP", "QUIC"]));
    port
}

/// The API server does not check a custom resource's selectors, but most are valid all the same.
fn cluster_selector(random: &mut Rng) -> Value {
    let mut selector = selector(random);
    for each in selector["matchExpressions"].as_array_mut().unwrap() {
        if each["operator"].as_str().unwrap().contains("Exist") && random.u8(..16) > 0 {
            each["values"] = json!([]);
        }
    }
    selector
}

fn cluster_pods(random: &mut Rng) -> Value {
    match random.u8(..5) {
        0 => json!({"namespaces": {"matchLabels": {}}}),
        1 | 2 => json!({"namespaces": cluster_selector(random)}),
        _ => json!({"pods": {"namespaceSelector": cluster_selector(random), "podSelector": cluster_selector(random)}}),
    }
}

fn cluster_rule(random: &mut Rng, peers: &str) -> Value {
    let networks = json!([["10.0.0.0/31"], ["10.0.0.0/8", "2001:db8::/32"], ["0.0.0.0/0"], ["fd00::2/128"]]);
    let peer = |random: &mut Rng| match random.u8(..40) {
        0 => json!({}),
        1 if peers == "to" => json!({"domainNames": ["example.com"]}),
        2..10 if peers == "to" => json!({"nodes": cluster_selector(random)}),
        10..18 if peers == "to" => json!({"networks": pick(random, networks.clone())}),
        _ => cluster_pods(random),
    };
    let protocol = |random: &mut Rng| {
        let port = pick(random, json!([{"number": 80}, {"number": 81}, {"range": {"start": 81, "end": 90}}]));
        match random.u8(..40) {
            0 => pick(random, json!([{}, {"destinationNamedPort": ""}])),
            1..14 => json!({"destinationNamedPort": pick(random, json!(["http", "dns"]))}),
            _ => json!({["tcp", "tcp", "udp", "sctp"][random.usize(..4)]: {"destinationPort": port}}),
        }
    };
    let mut rule =
        json!({"action": pick(random, json!(["Accept", "Deny", "Pass"])), "name": pick(random, json!(["", "x"]))});
    rule[peers] = (0..random.usize(1..3)).map(|_| peer(random)).collect();
    if random.bool() {
        rule["protocols"] = (0..random.usize(1..3)).map(|_| protocol(random)).collect();
    }
    rule
}

pub fn random_object(resource: usize, version: u64, random: &mut Rng) -> Value {
    let mut metadata = json!({"labels": labels(random), "resourceVersion": version.to_string()});
    match resource {
        0 => {
            let port = |random: &mut Rng| {
                let name = pick(random, json!(["http", "http", "dns", ""]));
                let protocol = pick(random, json!(["TCP", "TCP", "UDP"]));
                json!({"name": name, "protocol": protocol, "containerPort": pick(random, json!([80, 90]))})
            };
            let ips = [&ADDRESSES[..4], &ADDRESSES[4..6]].map(|family| json!({"ip": random.choice(family)}));
            let spec = json!({
                "nodeName": pick(random, json!(["n1", "n1", "n1", "n2", "n2", ""])), "hostNetwork": random.u8(..10) == 0,
                "containers": [{"ports": some(random, 2, port)}],
            });
            let phase = if random.u8(..8) == 0 { "Succeeded" } else { "Running" };
            // Only a node gives a pod addresses.
            let count = if spec["nodeName"] == "" { 0 } else { [0, 1, 1, 1, 2, 2][random.usize(..6)] };
            let sandbox = json!({
                "type": "PodReadyToStartContainers", "status": pick(random, json!(["True", "True", "True", "Unknown", "False"])),
                "lastTransitionTime": pick(random, json!(["2026-01-01T00:00:01Z", "2026-01-01T00:00:02Z"])),
            });
            let conditions = [sandbox, json!({"type": "Ready", "status": pick(random, json!(["True", "False"]))})];
            if random.u8(..4) == 0 {
                metadata["deletionTimestamp"] = "2026-01-01T00:00:03Z".into();
            }
            let status = json!({"phase": phase, "podIPs": ips[..count], "conditions": conditions});
            json!({"metadata": metadata, "spec": spec, "status": status})
        }
        1 => json!({"metadata": metadata}),
        3 => {
            let addresses =
                some(random, 2, |random| json!({"type": "InternalIP", "address": random.choice(&ADDRESSES[6..])}));
            json!({"metadata": metadata, "status": {"addresses": addresses}})
        }
        4 => {
            let spec = json!({
                "tier": pick(random, json!(["Admin", "Baseline"])), "priority": pick(random, json!([0, 5, 5, 1000])),
                "subject": cluster_pods(random),
                "ingress": some(random, 3, |random| cluster_rule(random, "from")),
                "egress": some(random, 3, |random| cluster_rule(random, "to")),
            });
            json!({"metadata": metadata, "spec": spec})
        }
        _ => {
            let spec = json!({
                "podSelector": selector(random),
                "policyTypes": pick(random, json!([["Ingress"], ["Egress"], ["Ingress", "Egress"], ["Ingress", "Egress"], [], ["Ingress", "Sideways"]])),
                "ingress": some(random, 2, |random| json!({"from": some(random, 2, peer), "ports": some(random, 2, port)})),
                "egress": some(random, 2, |random| json!({"to": some(random, 2, peer), "ports": some(random, 2, port)})),
            });
            json!({"metadata": metadata, "spec": spec})
        }
    }
}

/// Returns the object as a watch would deliver it. Null stands for an object that cannot be decoded.
pub fn decoded(resource: usize, object: &Value) -> Option<Box<dyn Any>> {
    Some(match resource {
        _ if object.is_null() => return None,
        0 => Box::new(from_value::<slim::Pod>(object.clone()).unwrap()),
        1 => Box::new(from_value::<slim::Namespace>(object.clone()).unwrap()),
        2 => Box::new(from_value::<slim::NetworkPolicy>(object.clone()).unwrap()),
        3 => Box::new(from_value::<slim::Node>(object.clone()).unwrap()),
        _ => Box::new(Json { bytes: object.to_string().into(), api_version: String::new(), kind: String::new() }),
    })
}
