//! Evaluates the policies straight from their JSON, one flow at a time, as the specifications describe.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::objects::{PORTS, addresses};
use crate::keyspace::split_id;
use crate::messages::v1::Protocol;

#[derive(Clone, Default)]
pub struct Objects {
    /// For each resource, this maps an id to the object. Null stands for an object that cannot be decoded.
    pub all: [BTreeMap<String, Value>; 5],
    pub has_cluster_policies: bool,
}

/// This is a pod's id and the pod.
type Pod<'a> = (&'a String, &'a Value);

/// A flow is a pod, whether the traffic is ingress, the peer's address, and the port.
pub type Flow = (String, bool, IpAddr, (Protocol, u16));

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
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

fn cluster_peers(rule: &Value) -> impl Iterator<Item = &Value> {
    items(&rule["from"]).iter().chain(items(&rule["to"]))
}

fn has_cluster_port(rule: &Value, destination: Option<&Value>, port: (Protocol, u16)) -> bool {
    let protocol = port.0.short_name();
    let matches = |each: &Value| {
        let numbers = &each[protocol.to_lowercase()]["destinationPort"];
        let first = [&each["destinationNamedPort"], &numbers["number"], &numbers["range"]["start"]]
            .into_iter()
            .find(|it| !it.is_null());
        let as_in_a_network_policy = json!({"protocol": protocol, "port": first, "endPort": numbers["range"]["end"]});
        first.is_some() && port_matches(&as_in_a_network_policy, destination, port)
    };
    rule["protocols"].is_null() || items(&rule["protocols"]).iter().any(matches)
}

impl Objects {
    /// Returns every flow that the specification allows.
    pub fn admitted(&self) -> BTreeSet<Flow> {
        let mut flows = BTreeSet::new();
        let peers = Vec::from_iter(addresses().map(|address| (address, self.pod_at(address))));
        for (id, pod) in &self.all[0] {
            if pod["spec"]["hostNetwork"] != false || pod["spec"]["nodeName"] == "" {
                continue;
            }
            let is_closed = self.has_cluster_policies && self.namespace(split_id(id).0).is_none();
            for is_ingress in [true, false] {
                let rules = self.rules(id, pod, is_ingress);
                let [admin, baseline] =
                    ["Admin", "Baseline"].map(|tier| self.cluster_rules(tier, (id, pod), is_ingress));
                for (address, other) in &peers {
                    let has_peer = |rule: &&&Value| {
                        let peers = items(&rule[if is_ingress { "from" } else { "to" }]);
                        peers.is_empty()
                            || peers.iter().any(|peer| self.peer_matches(peer, split_id(id).0, *address, *other))
                    };
                    let ports: Vec<_> =
                        rules.iter().flatten().filter(has_peer).map(|rule| items(&rule["ports"])).collect();
                    let destination = if is_ingress { Some(pod) } else { other.map(|(_, other)| other) };
                    let [admin, baseline] = [&admin, &baseline].map(|rules| {
                        Vec::from_iter(rules.iter().filter(|(_, rule)| self.has_cluster_peer(rule, *address, *other)))
                    });
                    for port in PORTS {
                        let has_port = |ports: &&[Value]| {
                            ports.is_empty() || ports.iter().any(|each| port_matches(each, destination, port))
                        };
                        let decide = |tier: &[&(&str, &Value)]| {
                            let (action, _) =
                                tier.iter().find(|(_, rule)| has_cluster_port(rule, destination, port))?;
                            (*action != "Pass").then_some(*action == "Accept")
                        };
                        let by_network_policy = rules.is_some().then(|| ports.iter().any(has_port));
                        let is_allowed = decide(&admin).or(by_network_policy).or(decide(&baseline)).unwrap_or(true);
                        let is_itself = other.is_some_and(|(other, _)| other == id);
                        flows.extend(
                            (is_itself || (is_allowed && !is_closed)).then(|| (id.clone(), is_ingress, *address, port)),
                        );
                    }
                }
            }
        }
        flows
    }

    fn namespace(&self, name: &str) -> Option<&Value> {
        self.all[1].get(name).filter(|object| !object.is_null())
    }

    fn selects_namespace(&self, selector: &Value, name: &str) -> bool {
        let label = |key: &str| match key {
            "kubernetes.io/metadata.name" => Some(name.into()),
            _ => self.namespace(name).map(|object| object["metadata"]["labels"][key].clone()),
        };
        selects(selector, label, false)
    }

    /// Returns the action and the rule of each rule of the tier that applies to the pod. A null rule matches everything.
    fn cluster_rules(&self, tier: &str, pod: Pod, is_ingress: bool) -> Vec<(&str, &Value)> {
        let tier_of = |policy: &Value| policy["spec"]["tier"].as_str().unwrap_or("Admin") == tier;
        let mut policies = Vec::from_iter(self.all[4].values().filter(|policy| tier_of(policy)));
        policies.sort_by_key(|policy| policy["spec"]["priority"].as_u64().unwrap_or(0));
        let mut rules = Vec::new();
        for policy in policies {
            let subject = &policy["spec"]["subject"];
            let knows_subject = self.is_usable(subject);
            if policy.is_null() {
                rules.push(("Deny", &Value::Null));
            } else if knows_subject && !self.selects_pods(subject, pod) {
                continue;
            }
            for rule in items(&policy["spec"][if is_ingress { "ingress" } else { "egress" }]) {
                let is_unknown = |each: &Value| *each == json!({}) || each["destinationNamedPort"] == "";
                let is_usable = cluster_peers(rule).all(|peer| self.is_usable(peer))
                    && !items(&rule["protocols"]).iter().any(is_unknown);
                rules.push(match rule["action"].as_str().unwrap() {
                    "Accept" if !is_usable || !knows_subject => continue,
                    _ if !is_usable => ("Deny", &Value::Null),
                    "Pass" if !knows_subject => ("Deny", rule),
                    action => (action, rule),
                });
            }
        }
        rules
    }

    fn is_usable(&self, peer: &Value) -> bool {
        let selectors =
            [&peer["namespaces"], &peer["pods"]["namespaceSelector"], &peer["pods"]["podSelector"], &peer["nodes"]];
        let is_valid = |each: &Value| match each["operator"].as_str().unwrap() {
            "In" | "NotIn" => true,
            operator => operator != "Near" && items(&each["values"]).is_empty(),
        };
        let knows_nodes = !self.all[3].values().any(Value::is_null);
        (["namespaces", "pods", "networks"].iter().any(|field| peer.get(field).is_some())
            || (peer.get("nodes").is_some() && knows_nodes))
            && selectors.iter().flat_map(|selector| items(&selector["matchExpressions"])).all(is_valid)
    }

    fn selects_pods(&self, peer: &Value, (id, pod): Pod) -> bool {
        match (peer.get("namespaces"), peer.get("pods")) {
            (Some(selector), _) => self.selects_namespace(selector, split_id(id).0),
            (_, Some(both)) => {
                self.selects_namespace(&both["namespaceSelector"], split_id(id).0)
                    && selects_pod(&both["podSelector"], pod, false)
            }
            _ => false,
        }
    }

    fn has_cluster_peer(&self, rule: &Value, address: IpAddr, other: Option<Pod>) -> bool {
        let matches = |peer: &Value| {
            let has_address = |node: &&Value| {
                items(&node["status"]["addresses"]).iter().any(|each| each["address"] == json!(address))
            };
            let mut nodes = self.all[3].values().filter(has_address);
            let mut networks =
                items(&peer["networks"]).iter().map(|range| range.as_str().unwrap().parse::<IpNet>().unwrap());
            other.is_some_and(|other| self.selects_pods(peer, other))
                || peer.get("nodes").is_some_and(|selector| nodes.any(|node| selects_pod(selector, node, false)))
                || networks.any(|range| range.contains(&address))
        };
        rule.is_null() || cluster_peers(rule).any(matches)
    }

    /// Returns `None` if the pod is not isolated.
    fn rules(&self, id: &str, pod: &Value, is_ingress: bool) -> Option<Vec<&Value>> {
        let mut rules = None;
        let (name, field) = if is_ingress { ("Ingress", "ingress") } else { ("Egress", "egress") };
        for (_, policy) in self.all[2].iter().filter(|(policy, _)| split_id(policy).0 == split_id(id).0) {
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

    fn pod_at(&self, address: IpAddr) -> Option<Pod<'_>> {
        let shows = |pod: &Value| is_running(pod) && items(&pod["status"]["podIPs"]).contains(&json!({"ip": address}));
        let condition =
            |pod: &Value, number: usize, status: &str| pod["status"]["conditions"][number]["status"] == status;
        let is_staying = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_null();
        let evidence = |pod: &Value| {
            let since =
                condition(pod, 0, "True").then(|| pod["status"]["conditions"][0]["lastTransitionTime"].to_string());
            (since, is_staying(pod), condition(pod, 1, "True"))
        };
        let mut pods: Vec<_> =
            self.all[0].iter().filter(|(_, pod)| shows(pod) && !condition(pod, 0, "False")).collect();
        pods.sort_by_key(|(_, pod)| evidence(pod));
        let (id, pod) = pods.pop()?;
        let is_healthy = |pod: &Value| is_staying(pod) && condition(pod, 1, "True");
        let is_undecided =
            pods.iter().any(|(_, other)| evidence(other) == evidence(pod) || (is_healthy(other) && !is_healthy(pod)));
        (!is_undecided).then_some((id, pod))
    }

    fn peer_matches(&self, peer: &Value, own_namespace: &str, address: IpAddr, other: Option<Pod>) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            let has = |range: &Value| range.as_str().unwrap().parse::<IpNet>().map(|range| range.contains(&address));
            return has(&block["cidr"]) == Ok(true)
                && items(&block["except"]).iter().all(|hole| has(hole) == Ok(false));
        }
        let Some((namespace, pod)) = other.map(|(id, pod)| (split_id(id).0, pod)) else { return false };
        *peer != json!({})
            && peer
                .get("namespaceSelector")
                .map_or(namespace == own_namespace, |selector| self.selects_namespace(selector, namespace))
            && peer.get("podSelector").is_none_or(|selector| selects_pod(selector, pod, false))
    }
}
