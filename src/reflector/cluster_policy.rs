//! Reads the JSON of a ClusterNetworkPolicy. Its versions `v1alpha2` and `v1beta1` have the same fields.
//!
//! A field that ksr does not know may narrow or widen a rule, so it makes that rule unusable, and is never skipped.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::messages::v1::firewall_entry::{NamedPort, PortRange};
use crate::messages::v1::selector::{Operator, Requirement};
use crate::messages::v1::{Protocol, Selector};
use crate::source::Target;

pub const GROUP: &str = "policy.networking.k8s.io";
pub const PLURAL: &str = "clusternetworkpolicies";
pub const KIND: &str = "ClusterNetworkPolicy";
pub const NO_DOMAIN_NAMES: &str = "ksr does not support domainNames";
const LAST_PRIORITY: u32 = 1000;

pub fn target() -> Target {
    Target::Named { group: GROUP.to_owned(), plural: PLURAL.to_owned(), version: None }
}

/// Each error names a field, and says what is wrong with it.
pub struct ClusterPolicy {
    pub tier: Result<Tier, String>,
    pub priority: Result<u32, String>,
    pub subject: Result<Pods, String>,
    pub ingress: Vec<Rule>,
    pub egress: Vec<Rule>,
    /// These are the problems with the fields of `spec` itself.
    other_problems: Vec<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Admin,
    Baseline,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
pub enum Action {
    Accept,
    Deny,
    Pass,
}

pub struct Rule {
    pub name: String,
    /// An action that ksr does not know counts as a denial.
    pub action: Action,
    pub traffic: Result<Traffic, String>,
}

#[derive(Default)]
pub struct Traffic {
    pub pods: Vec<Pods>,
    pub nodes: Vec<Selector>,
    pub networks: Vec<IpNet>,
    /// If both of these lists are empty, every port of every protocol matches.
    pub ports: Vec<PortRange>,
    pub named_ports: Vec<NamedPort>,
}

#[derive(Default)]
pub struct Pods {
    pub namespaces: Selector,
    pub pods: Selector,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
enum PeerField {
    Namespaces(SelectorField),
    #[serde(rename_all = "camelCase")]
    Pods {
        #[serde(default)]
        namespace_selector: SelectorField,
        pod_selector: SelectorField,
    },
    Nodes(SelectorField),
    Networks(Vec<String>),
    DomainNames(serde::de::IgnoredAny),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct SelectorField {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<RequirementField>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RequirementField {
    key: String,
    operator: String,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
enum ProtocolField {
    Tcp(PortsField),
    Udp(PortsField),
    Sctp(PortsField),
    DestinationNamedPort(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct PortsField {
    destination_port: PortField,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
enum PortField {
    Number(u16),
    Range { start: u16, end: u16 },
}

impl ClusterPolicy {
    pub fn read(object: &Value) -> Self {
        let spec = &object["spec"];
        let priority = spec["priority"].as_u64().filter(|priority| *priority <= LAST_PRIORITY.into());
        let mut other_problems = unknown_fields("spec", spec, &["tier", "priority", "subject", "ingress", "egress"]);
        let mut rules = |direction: &str, peers: &str| match &spec[direction] {
            Value::Null => Vec::new(),
            Value::Array(rules) => {
                let read = |(index, rule)| Rule::read(&format!("spec.{direction}[{index}]"), rule, peers);
                rules.iter().enumerate().map(read).collect()
            }
            _ => {
                other_problems.push(format!("spec.{direction}: write a list"));
                vec![Rule::read(&format!("spec.{direction}"), &Value::Null, peers)]
            }
        };
        Self {
            tier: decode("spec.tier", &spec["tier"]),
            priority: priority.map(|number| number as u32).ok_or("spec.priority: write 0 to 1000".to_owned()),
            subject: match decode("spec.subject", &spec["subject"]) {
                Ok(peer) => pods("spec.subject", peer),
                Err(why) => Err(why),
            },
            ingress: rules("ingress", "from"),
            egress: rules("egress", "to"),
            other_problems,
        }
    }

    /// Returns whether ksr understands everything but the rules.
    pub fn is_understood(&self) -> bool {
        self.tier.is_ok() && self.priority.is_ok() && self.subject.is_ok() && self.other_problems.is_empty()
    }

    pub fn problems(&self) -> Vec<String> {
        let own = [self.tier.as_ref().err(), self.priority.as_ref().err(), self.subject.as_ref().err()];
        let of_rules = self.ingress.iter().chain(&self.egress).filter_map(|rule| rule.traffic.as_ref().err());
        self.other_problems.iter().chain(own.into_iter().flatten()).chain(of_rules).cloned().collect()
    }
}

impl Rule {
    /// `peers` is the name of the rule's field that lists them.
    fn read(place: &str, rule: &Value, peers: &str) -> Self {
        let action = Action::deserialize(&rule["action"]).ok();
        let unknown = unknown_fields(place, rule, &["name", "action", "protocols", peers]).into_iter().next();
        let traffic = match (unknown, action) {
            (Some(why), _) => Err(why),
            (None, None) => Err(format!("{place}.action: write Accept, Deny or Pass")),
            (None, Some(_)) => Traffic::read(place, rule, peers),
        };
        Self {
            name: rule["name"].as_str().unwrap_or_default().to_owned(),
            action: action.unwrap_or(Action::Deny),
            traffic,
        }
    }
}

impl Traffic {
    fn read(rule_place: &str, rule: &Value, peers: &str) -> Result<Self, String> {
        let mut traffic = Self::default();
        for (place, peer) in items(&format!("{rule_place}.{peers}"), &rule[peers])? {
            match decode(&place, peer)? {
                PeerField::DomainNames(_) => return Err(format!("{place}: {NO_DOMAIN_NAMES}")),
                PeerField::Nodes(nodes) if peers == "to" => traffic.nodes.push(selector(&place, nodes)?),
                PeerField::Networks(ranges) if peers == "to" && !ranges.is_empty() => {
                    for range in ranges {
                        let advice = || format!("{place}.networks: write ranges, such as 192.0.2.0/24");
                        traffic.networks.push(range.parse::<IpNet>().map_err(|_| advice())?.trunc());
                    }
                }
                other => traffic.pods.push(pods(&place, other)?),
            }
        }
        if rule["protocols"].is_null() {
            return Ok(traffic);
        }
        for (place, protocol) in items(&format!("{rule_place}.protocols"), &rule["protocols"])? {
            let (protocol, ports) = match decode(&place, protocol)? {
                ProtocolField::Tcp(ports) => (Protocol::Tcp, ports),
                ProtocolField::Udp(ports) => (Protocol::Udp, ports),
                ProtocolField::Sctp(ports) => (Protocol::Sctp, ports),
                ProtocolField::DestinationNamedPort(name) if name.is_empty() => {
                    return Err(format!("{place}.destinationNamedPort: write the port's name"));
                }
                // The name stands for the pod's port of that name, whatever its protocol.
                ProtocolField::DestinationNamedPort(name) => {
                    let named =
                        |protocol: Protocol| NamedPort { name: name.clone(), protocol: protocol.into(), number: 0 };
                    traffic.named_ports.extend([Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(named));
                    continue;
                }
            };
            let (first, last) = match ports.destination_port {
                PortField::Number(number) => (number, number),
                PortField::Range { start, end } => (start, end),
            };
            if first == 0 || first > last {
                return Err(format!("{place}: write ports from 1 to 65535, with the lower one first"));
            }
            traffic.ports.push(PortRange { protocol: protocol.into(), first: first.into(), last: last.into() });
        }
        Ok(traffic)
    }
}

fn pods(place: &str, peer: PeerField) -> Result<Pods, String> {
    match peer {
        PeerField::Namespaces(namespaces) => Ok(Pods { namespaces: selector(place, namespaces)?, ..Pods::default() }),
        PeerField::Pods { namespace_selector, pod_selector } => {
            Ok(Pods { namespaces: selector(place, namespace_selector)?, pods: selector(place, pod_selector)? })
        }
        _ => Err(format!("{place}: write `namespaces` or `pods`, or in an egress rule `nodes` or some `networks`")),
    }
}

/// The API server does not check the selectors of a custom resource.
fn selector(place: &str, field: SelectorField) -> Result<Selector, String> {
    let mut selector = Selector { match_labels: field.match_labels, ..Selector::default() };
    for RequirementField { key, operator, values } in field.match_expressions {
        let operator = match (operator.as_str(), values.is_empty()) {
            ("In", false) => Operator::In,
            ("NotIn", false) => Operator::NotIn,
            ("Exists", true) => Operator::Exists,
            ("DoesNotExist", true) => Operator::DoesNotExist,
            _ => return Err(format!("{place}: write In or NotIn with values, or Exists or DoesNotExist with none")),
        };
        selector.match_expressions.push(Requirement { key, operator: operator.into(), values });
    }
    Ok(selector)
}

fn decode<T: DeserializeOwned>(place: &str, value: &Value) -> Result<T, String> {
    if value.as_object().is_some_and(|fields| fields.len() != 1) {
        return Err(format!("{place}: give it exactly one field; an empty one comes from a newer CRD"));
    }
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().to_string().as_str() {
        "." => format!("{place}: {}", error.inner()),
        path => format!("{place}.{path}: {}", error.inner()),
    })
}

/// Returns each item of a list that must not be empty, with its path.
fn items<'a>(place: &str, list: &'a Value) -> Result<Vec<(String, &'a Value)>, String> {
    let items = list.as_array().filter(|items| !items.is_empty());
    let items = items.ok_or_else(|| format!("{place}: write a list with at least one item"))?;
    Ok(items.iter().enumerate().map(|(index, item)| (format!("{place}[{index}]"), item)).collect())
}

fn unknown_fields(place: &str, object: &Value, known: &[&str]) -> Vec<String> {
    let names = object.as_object().into_iter().flat_map(|fields| fields.keys());
    let unknown = names.filter(|name| !known.contains(&name.as_str()));
    unknown.map(|name| format!("{place}.{name}: unknown field; check its spelling and its indentation")).collect()
}
