//! Gives the firewall's tests random objects, a plain evaluator of Kubernetes' specification, and agents.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, from_value, json};

use crate::client::{Direction, Firewall};
use crate::config::FirewallLimits;
use crate::keyspace::{ClusterPrefix, split_id};
use crate::messages::v1::Protocol;
use crate::source::slim;

/// These are the ids of the pods, the namespaces and the policies.
pub const IDS: [&[&str]; 3] = [&["a/p", "a/q", "a/r", "b/p", "b/q"], &["a", "b"], &["a/x", "a/y", "a/z", "b/x"]];
/// There are few addresses, so that pods often report the same one. The last two are outside the cluster.
const ADDRESSES: [&str; 8] =
    ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.1.1", "fd00::1", "fd00::2", "192.0.2.1", "2001:db8::1"];
const PORTS: [(Protocol, u16); 5] =
    [(Protocol::Tcp, 80), (Protocol::Tcp, 81), (Protocol::Tcp, 90), (Protocol::Udp, 80), (Protocol::Sctp, 81)];
const NODES: [&str; 2] = ["n1", "n2"];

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
        _ => Box::new(from_value::<slim::NetworkPolicy>(object.clone()).unwrap()),
    })
}

/// For each resource, this maps an id to the object's creation time and the object.
#[derive(Clone, Default)]
pub struct Objects(pub [BTreeMap<String, (i64, Value)>; 3]);

/// A flow is a pod, whether the traffic is ingress, the peer's address, and the port.
pub type Flow = (String, bool, IpAddr, (Protocol, u16));

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn addresses() -> impl Iterator<Item = IpAddr> {
    ADDRESSES.iter().map(|address| address.parse().unwrap())
}

/// `label` returns `None` if the labels are not known. `unknown` is the result for an unknown operator.
fn selects(selector: &Value, label: impl Fn(&str) -> Option<Value>, unknown: bool) -> bool {
    selector["matchLabels"].as_object().unwrap().iter().all(|(key, value)| label(key).as_ref() == Some(value))
        && items(&selector["matchExpressions"]).iter().all(|each| {
            let value = label(each["key"].as_str().unwrap());
            match each["operator"].as_str().unwrap() {
                "In" => value.is_some_and(|value| items(&each["values"]).contains(&value)),
                "NotIn" => value.is_some_and(|value| !items(&each["values"]).contains(&value)),
                "Exists" => value.is_some_and(|value| !value.is_null()),
                "DoesNotExist" => value.is_some_and(|value| value.is_null()),
                _ => unknown,
            }
        })
}

fn selects_pod(selector: &Value, pod: &Value, unknown: bool) -> bool {
    selects(selector, |key| Some(pod["metadata"]["labels"][key].clone()), unknown)
}

fn is_running(pod: &Value) -> bool {
    pod["spec"]["hostNetwork"] == false && pod["status"]["phase"] == "Running"
}

fn port_matches(port: &Value, destination: Option<&Value>, (protocol, number): (Protocol, u16)) -> bool {
    let declared =
        destination.filter(|pod| is_running(pod)).map_or(&[][..], |pod| items(&pod["spec"]["containers"][0]["ports"]));
    port["protocol"] == protocol.short_name()
        && match port["port"].as_u64() {
            Some(first) => (first..=port["endPort"].as_u64().unwrap_or(first)).contains(&number.into()),
            None if port["port"].is_null() => true,
            None => declared.iter().any(|each| {
                each["name"] == port["port"] && each["protocol"] == port["protocol"] && each["containerPort"] == number
            }),
        }
}

impl Objects {
    /// Returns every flow that the specification allows.
    pub fn admitted(&self) -> BTreeSet<Flow> {
        let mut flows = BTreeSet::new();
        let peers = Vec::from_iter(addresses().map(|address| (address, self.pod_at(address))));
        for (id, (_, pod)) in &self.0[0] {
            if pod["spec"]["hostNetwork"] != false || pod["spec"]["nodeName"] == "" {
                continue;
            }
            for is_ingress in [true, false] {
                let rules = self.rules(id, pod, is_ingress);
                for (address, other) in &peers {
                    let is_open = rules.is_none() || other.is_some_and(|(other, _)| other == id);
                    let has_peer = |rule: &&&Value| {
                        let peers = items(&rule[if is_ingress { "from" } else { "to" }]);
                        peers.is_empty()
                            || peers.iter().any(|peer| self.peer_matches(peer, split_id(id).0, *address, *other))
                    };
                    let rules: Vec<_> =
                        rules.iter().flatten().filter(has_peer).map(|rule| items(&rule["ports"])).collect();
                    let destination = if is_ingress { Some(pod) } else { other.map(|(_, other)| other) };
                    for port in PORTS {
                        let has_port = |ports: &&[Value]| {
                            ports.is_empty() || ports.iter().any(|each| port_matches(each, destination, port))
                        };
                        flows.extend(
                            (is_open || rules.iter().any(has_port)).then(|| (id.clone(), is_ingress, *address, port)),
                        );
                    }
                }
            }
        }
        flows
    }

    /// Returns `None` if the pod is not isolated.
    fn rules(&self, id: &str, pod: &Value, is_ingress: bool) -> Option<Vec<&Value>> {
        let mut rules = None;
        let (name, field) = if is_ingress { ("Ingress", "ingress") } else { ("Egress", "egress") };
        for (_, (_, policy)) in self.0[2].iter().filter(|(policy, _)| split_id(policy).0 == split_id(id).0) {
            let spec = &policy["spec"];
            let types = items(&spec["policyTypes"]);
            let applies =
                types.contains(&name.into()) || (types.is_empty() && (is_ingress || !items(&spec[field]).is_empty()));
            if policy.is_null()
                || ((applies || types.contains(&"Sideways".into())) && selects_pod(&spec["podSelector"], pod, true))
            {
                let allowing: &mut Vec<_> = rules.get_or_insert_default();
                if !policy.is_null() && applies && selects_pod(&spec["podSelector"], pod, false) {
                    allowing.extend(items(&spec[field]));
                }
            }
        }
        rules
    }

    fn pod_at(&self, address: IpAddr) -> Option<(&String, &Value)> {
        let shows = |pod: &Value| is_running(pod) && items(&pod["status"]["podIPs"]).contains(&json!({"ip": address}));
        let condition =
            |pod: &Value, number: usize, status: &str| pod["status"]["conditions"][number]["status"] == status;
        let is_staying = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_null();
        let evidence = |pod: &Value| {
            let since =
                condition(pod, 0, "True").then(|| pod["status"]["conditions"][0]["lastTransitionTime"].to_string());
            (since, is_staying(pod), condition(pod, 1, "True"))
        };
        let all = self.0[0].iter().map(|(id, (_, pod))| (id, pod));
        let mut pods: Vec<_> = all.filter(|(_, pod)| shows(pod) && !condition(pod, 0, "False")).collect();
        pods.sort_by_key(|(_, pod)| evidence(pod));
        let (id, pod) = pods.pop()?;
        let is_healthy = |pod: &Value| is_staying(pod) && condition(pod, 1, "True");
        let is_undecided =
            pods.iter().any(|(_, other)| evidence(other) == evidence(pod) || (is_healthy(other) && !is_healthy(pod)));
        (!is_undecided).then_some((id, pod))
    }

    fn peer_matches(
        &self,
        peer: &Value,
        own_namespace: &str,
        address: IpAddr,
        other: Option<(&String, &Value)>,
    ) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            let has = |range: &Value| range.as_str().unwrap().parse::<IpNet>().map(|range| range.contains(&address));
            return has(&block["cidr"]) == Ok(true)
                && items(&block["except"]).iter().all(|hole| has(hole) == Ok(false));
        }
        let Some((namespace, pod)) = other.map(|(id, pod)| (split_id(id).0, pod)) else { return false };
        let known = self.0[1].get(namespace).map(|(_, object)| object).filter(|object| !object.is_null());
        let label = |key: &str| match key {
            "kubernetes.io/metadata.name" => Some(namespace.into()),
            _ => known.map(|object| object["metadata"]["labels"][key].clone()),
        };
        *peer != json!({})
            && peer
                .get("namespaceSelector")
                .map_or(namespace == own_namespace, |selector| selects(selector, label, false))
            && peer.get("podSelector").is_none_or(|selector| selects_pod(selector, pod, false))
    }
}

/// This holds the client's firewall for each node.
pub struct Agents(Vec<Firewall>);

impl Agents {
    pub fn new(cluster_prefix: &ClusterPrefix) -> Self {
        Self(NODES.iter().map(|node| Firewall::new(cluster_prefix, node)).collect())
    }

    pub fn receive(&mut self, key: &[u8], value: Option<&[u8]>) {
        for firewall in &mut self.0 {
            let mut undecodable = Vec::new();
            firewall.edit([(key.to_vec(), value.map(<[u8]>::to_vec))].into_iter(), &mut undecodable);
            assert_eq!(undecodable, []);
        }
    }

    /// Returns a flow that the agents allow in the middle of a change, though it is denied before and after.
    pub fn leak(&self, before: &BTreeSet<Flow>, after: &BTreeSet<Flow>) -> Option<Flow> {
        // A pod has one address in a family. While that is unconfirmed, no packet of the family is taken for the pod's.
        let is_unconfirmed = |(pod, _, peer, _): &Flow| {
            self.0
                .iter()
                .filter_map(|firewall| firewall.pod(pod))
                .any(|pod| pod.unconfirmed_ips.contains(&peer.to_string()))
        };
        self.admitted()
            .into_iter()
            .find(|flow| !before.contains(flow) && !after.contains(flow) && !is_unconfirmed(flow))
    }

    pub fn admitted(&self) -> BTreeSet<Flow> {
        let mut flows = BTreeSet::new();
        for (firewall, pod) in self.0.iter().flat_map(|firewall| firewall.pods().map(move |pod| (firewall, pod))) {
            for direction in [Direction::Ingress, Direction::Egress] {
                let rules = firewall.rules(pod, direction);
                for address in addresses() {
                    let rules: Vec<_> = rules.iter().filter(|rule| firewall.has_peer(rule, address)).collect();
                    let allowed = PORTS.into_iter().filter(|(protocol, port)| {
                        rules.iter().find(|rule| rule.has_port(*protocol, *port)).unwrap().allows
                    });
                    flows
                        .extend(allowed.map(|port| (pod.name.clone(), direction == Direction::Ingress, address, port)));
                }
            }
        }
        flows
    }
}

/// Returns limits that the random objects often reach.
pub fn tight_limits() -> FirewallLimits {
    FirewallLimits {
        broad_selectors: 2,
        selectors_per_label: 1,
        matches: 4,
        matches_per_pod: 1,
        ranges: 110,
        total_matches: 4,
        total_matches_per_pod: 2,
        ..FirewallLimits::default()
    }
}
