//! Turns a NetworkPolicy into rules. A part that is not understood allows nothing, and the policy still isolates.

use std::collections::BTreeSet;
use std::rc::Rc;

use ipnet::IpNet;

use super::selector::{LabelOwner, PodSelector, size_of_value};
use crate::blocks::subtract;
use crate::keyspace::firewall::NETWORK_POLICY_ORDER;
use crate::keyspace::split_id;
use crate::messages::v1::firewall_entry::{Action, NamedPort, Peer, Policy, PortRange, Rule};
use crate::messages::v1::network_policy::{self as source, Type, port};
use crate::messages::v1::{NetworkPolicy, Protocol};

/// For each of its pods, an agent looks up the port names of each ingress rule, and of each peer of an egress rule. Such
/// a look-up counts as this many ranges.
const RANGES_PER_LOOK_UP: usize = 50;
const UNKNOWN_SUBJECT: &str =
    "its pod selector is not understood, so it isolates all that it may select and allows nothing";
pub const EVERYWHERE: [&str; 2] = ["0.0.0.0/0", "::/0"];

pub struct Compiled {
    /// The policy applies to these pods.
    pub subject: Rc<PodSelector>,
    pub message: Policy,
    /// Its rules name the sets of these different selectors.
    pub peers: Vec<Rc<PodSelector>>,
    /// Each message names a part that was not understood.
    pub lost: BTreeSet<&'static str>,
}

/// A peer of a rule is a selection of pods, a range, or the selected pods within a range.
struct ParsedPeer {
    pods: Option<PodSelector>,
    block: source::IpBlock,
}

impl Compiled {
    /// Nothing is known of the policy but its name, so it may select any pod of its namespace.
    pub fn unreadable(id: &str) -> Self {
        Self::isolating(id, PodSelector::in_namespace(split_id(id).0))
    }

    /// The result isolates the subject's pods in both directions, and allows nothing.
    fn isolating(id: &str, subject: PodSelector) -> Self {
        Self {
            subject: subject.finish(),
            message: Policy { name: id.to_owned(), isolates_ingress: true, isolates_egress: true, ..Policy::default() },
            peers: Vec::new(),
            lost: BTreeSet::new(),
        }
    }

    pub fn new(id: &str, policy: &NetworkPolicy) -> Self {
        let mut compiled = Self::without_rules(id, policy);
        if compiled.lost.contains(UNKNOWN_SUBJECT) {
            return compiled;
        }
        let namespace = split_id(id).0;
        let applies =
            |direction: Type| policy.policy_types.is_empty() || policy.policy_types.contains(&direction.into());
        for rule in policy.ingress.iter().filter(|_| applies(Type::Ingress)) {
            let parsed_peers = compiled.parsed_peers(namespace, rule);
            let rule = compiled.ports(rule);
            let rule = compiled.with_peers(rule, &parsed_peers);
            compiled.message.ingress.push(rule);
        }
        for (index, rule) in policy.egress.iter().filter(|_| applies(Type::Egress)).enumerate() {
            let first = compiled.message.egress.len();
            compiled.add_egress(namespace, rule);
            for (position, part) in compiled.message.egress.iter_mut().enumerate().skip(first) {
                part.index = (position != index).then_some(index as u32);
            }
        }
        compiled.peers.sort_by_key(|selector| selector.id);
        compiled.peers.dedup_by_key(|selector| selector.id);
        compiled
    }

    /// The result isolates the policy's pods, and allows nothing.
    pub fn without_rules(id: &str, policy: &NetworkPolicy) -> Self {
        let mut subject = PodSelector::in_namespace(split_id(id).0);
        let is_understood = policy.pod_selector.iter().all(|selector| subject.require(LabelOwner::Pod, selector));
        let mut compiled = Self::isolating(id, subject);
        let types: Vec<_> = policy.policy_types.iter().map(|each| Type::try_from(*each).unwrap_or_default()).collect();
        if types.contains(&Type::Unrecognized) {
            compiled.lost.insert("a policy type is not recognised, so it isolates in both directions");
        } else if types.is_empty() {
            // A policy from a file may have no types, so it gets the API server's default.
            compiled.message.isolates_egress = !policy.egress.is_empty();
        } else {
            compiled.message.isolates_ingress = types.contains(&Type::Ingress);
            compiled.message.isolates_egress = types.contains(&Type::Egress);
        }
        compiled.lost.extend((!is_understood).then_some(UNKNOWN_SUBJECT));
        compiled
    }

    /// Returns the number of address ranges that an agent makes of the rules. Counting stops just above `most`.
    pub fn ranges(&self, most: usize) -> usize {
        let Policy { ingress, egress, .. } = &self.message;
        let has_names = |rule: &&Rule| !rule.named_ports.is_empty();
        let egress_look_ups: usize = egress.iter().filter(has_names).map(|rule| rule.peers.len()).sum();
        let look_ups = ingress.iter().filter(has_names).count() + egress_look_ups;
        let blocks = ingress.iter().chain(egress).flat_map(|rule| &rule.peers).filter(|peer| !peer.cidr.is_empty());
        let ranges = blocks.filter_map(|peer| subtract(&peer.cidr, &peer.except)).flatten();
        look_ups * RANGES_PER_LOOK_UP + ranges.take(most + 1).count()
    }

    /// Only a pod has named ports, so the named ports get a rule of their own, in which every peer is a set of pods.
    fn add_egress(&mut self, namespace: &str, source: &source::Rule) {
        let mut parsed_peers = self.parsed_peers(namespace, source);
        let mut by_number = self.ports(source);
        let named_ports = std::mem::take(&mut by_number.named_ports);
        if by_number.all_ports || !by_number.ports.is_empty() {
            let rule = self.with_peers(by_number, &parsed_peers);
            self.message.egress.push(rule);
        }
        if !named_ports.is_empty() {
            let names: BTreeSet<_> = named_ports.iter().map(|port| port.name.clone()).collect();
            for peer in &mut parsed_peers {
                peer.pods.get_or_insert_default().port_names = names.iter().cloned().collect();
            }
            let rule = self.with_peers(Rule { named_ports, ..allowing() }, &parsed_peers);
            self.message.egress.push(rule);
        }
    }

    fn with_peers(&mut self, mut rule: Rule, parsed_peers: &[ParsedPeer]) -> Rule {
        for ParsedPeer { pods, block } in parsed_peers {
            let selector = pods.clone().map(PodSelector::finish);
            let set = selector.as_ref().map(|selector| selector.id.to_string()).unwrap_or_default();
            self.peers.extend(selector);
            rule.peers.push(Peer { set, cidr: block.cidr.clone(), except: block.except.clone() });
        }
        rule
    }

    fn parsed_peers(&mut self, namespace: &str, rule: &source::Rule) -> Vec<ParsedPeer> {
        if rule.peers.is_empty() {
            let block = |cidr: &str| source::IpBlock { cidr: cidr.to_owned(), except: Vec::new() };
            return EVERYWHERE.map(|cidr| ParsedPeer { pods: None, block: block(cidr) }).into();
        }
        let parsed_peers: Vec<_> = rule.peers.iter().filter_map(|peer| parse_peer(namespace, peer)).collect();
        if parsed_peers.len() < rule.peers.len() {
            self.lost.insert("a peer is not understood, and matches nothing");
        }
        parsed_peers
    }

    /// Returns a rule that has the ports of `source`, and no peers yet.
    fn ports(&mut self, source: &source::Rule) -> Rule {
        let mut rule = Rule { all_ports: source.ports.is_empty(), ..allowing() };
        for each in &source.ports {
            let range = |first, last| PortRange { protocol: each.protocol, first, last };
            match (&each.port, each.end_port) {
                _ if each.protocol() == Protocol::Unrecognized => {}
                (None, None) => rule.ports.push(range(1, 65535)),
                (Some(port::Port::Number(first)), last)
                    if *first > 0 && (*first..=65535).contains(&last.unwrap_or(*first)) =>
                {
                    rule.ports.push(range(*first, last.unwrap_or(*first)))
                }
                (Some(port::Port::Name(name)), None) => {
                    rule.named_ports.push(NamedPort { name: name.clone(), protocol: each.protocol, number: 0 })
                }
                _ => {}
            }
        }
        if rule.ports.len() + rule.named_ports.len() < source.ports.len() {
            self.lost.insert("a port is not understood, and matches nothing");
        }
        rule
    }
}

/// Each peer of an egress rule gets a copy of the rule's port names. This returns the memory that all the copies would
/// take, so that a policy can be refused before they are made.
pub fn size_of_port_names(policy: &NetworkPolicy) -> usize {
    let mut size = 0;
    for rule in &policy.egress {
        for each in &rule.ports {
            if let Some(port::Port::Name(name)) = &each.port {
                size += size_of_value(name) * rule.peers.len().max(EVERYWHERE.len());
            }
        }
    }
    size
}

fn allowing() -> Rule {
    Rule { action: Action::Allow.into(), order: NETWORK_POLICY_ORDER, ..Rule::default() }
}

fn parse_peer(namespace: &str, peer: &source::Peer) -> Option<ParsedPeer> {
    match (&peer.ip_block, &peer.namespace_selector, &peer.pod_selector) {
        (Some(block), None, None) => {
            let is_readable = block.except.iter().chain([&block.cidr]).all(|range| range.parse::<IpNet>().is_ok());
            is_readable.then(|| ParsedPeer { pods: None, block: block.clone() })
        }
        (Some(_), ..) | (None, None, None) => None,
        (None, namespaces, pods) => {
            let mut selection =
                if namespaces.is_some() { PodSelector::default() } else { PodSelector::in_namespace(namespace) };
            let is_understood = namespaces.iter().all(|selector| selection.require(LabelOwner::Namespace, selector))
                && pods.iter().all(|selector| selection.require(LabelOwner::Pod, selector));
            is_understood.then(|| ParsedPeer { pods: Some(selection), block: source::IpBlock::default() })
        }
    }
}
