//! Converts NetworkPolicies to the v1 schema.

use crate::config::Settings;
use crate::messages::v1::network_policy::{IpBlock, Peer, Port, Rule, Type, port};
use crate::messages::v1::selector::{Operator, Requirement};
use crate::messages::v1::{Metadata, NetworkPolicy, Selector};
use crate::reflector::definition::Reflector;
use crate::reflector::fields::part;
use crate::reflector::v1::addresses::cidr;
use crate::reflector::v1::define::reflector;
use crate::reflector::v1::values::{pick, protocol};
use crate::source::BuiltIn;
use crate::source::slim::{self, network_policy as source};

const TYPES: &[(&str, Type)] = &[("Ingress", Type::Ingress), ("Egress", Type::Egress)];
const OPERATORS: &[(&str, Operator)] = &[
    ("In", Operator::In),
    ("NotIn", Operator::NotIn),
    ("Exists", Operator::Exists),
    ("DoesNotExist", Operator::DoesNotExist),
];

impl_slim!(
    slim::NetworkPolicy,
    BuiltIn::namespaced::<Self>("networking.k8s.io", "networkpolicies", &["networkpolicy", "netpol"])
);

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let columns = &[("TYPES", "policyTypes"), ("POD-SELECTOR", "podSelector.matchLabels")];
    vec![reflector(settings, policy, columns).on_by_default()]
}

pub fn policy(policy: &slim::NetworkPolicy, metadata: Metadata) -> NetworkPolicy {
    let spec = part(&policy.spec).into_owned();
    NetworkPolicy {
        metadata: Some(metadata),
        pod_selector: Some(selector(spec.pod_selector.unwrap_or_default())),
        policy_types: spec.policy_types.iter().map(|direction| pick(direction, TYPES)).collect(),
        ingress: spec.ingress.into_iter().map(|each| rule(each.from, each.ports)).collect(),
        egress: spec.egress.into_iter().map(|each| rule(each.to, each.ports)).collect(),
    }
}

fn rule(peers: Vec<source::Peer>, ports: Vec<source::Port>) -> Rule {
    let peer = |peer: source::Peer| Peer {
        pod_selector: peer.pod_selector.map(selector),
        namespace_selector: peer.namespace_selector.map(selector),
        ip_block: peer
            .ip_block
            .map(|block| IpBlock { cidr: cidr(block.cidr), except: block.except.iter().map(cidr).collect() }),
    };
    let port = |port: source::Port| Port {
        protocol: protocol(&port.protocol),
        port: port.port.map(|id| id.name().cloned().map_or(port::Port::Number(id.int_val as u32), port::Port::Name)),
        end_port: port.end_port.map(|end| end as u32),
    };
    Rule { peers: peers.into_iter().map(peer).collect(), ports: ports.into_iter().map(port).collect() }
}

fn selector(selector: source::Selector) -> Selector {
    let requirement = |each: source::Requirement| Requirement {
        key: each.key,
        operator: pick(&each.operator, OPERATORS),
        values: each.values,
    };
    Selector {
        match_labels: selector.match_labels,
        match_expressions: selector.match_expressions.into_iter().map(requirement).collect(),
    }
}
