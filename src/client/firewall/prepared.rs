//! Does the part of resolving a policy's rules that is the same for every pod, once, when the policy arrives.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::blocks::subtract;
use crate::messages::v1::Protocol;
use crate::messages::v1::firewall_entry::{Action, NamedPort, Policy, PortRange, Rule};

#[derive(Debug)]
pub struct PreparedPolicy {
    pub stored: Policy,
    pub ingress: Vec<Arc<PreparedRule>>,
    pub egress: Vec<Arc<PreparedRule>>,
}

#[derive(Debug, Default)]
pub struct PreparedRule {
    pub order: u32,
    pub allows: bool,
    pub passes: bool,
    pub name: String,
    pub index: u32,
    /// All members of these sets are peers.
    pub sets: Vec<String>,
    /// All addresses in this block are peers.
    pub ranges: Block,
    /// The members of each of these sets are peers if they are within its block.
    pub narrowed_sets: Vec<(String, Block)>,
    /// `None` stands for every port of every protocol.
    pub ports: Option<Vec<PortRange>>,
    /// These are the protocols and the names of the named ports, sorted.
    port_names: Vec<(i32, String)>,
}

/// A block is a range without its holes, as sorted ranges that do not overlap.
#[derive(Debug, Default)]
pub struct Block(pub Vec<IpNet>);

impl Block {
    pub fn contains(&self, address: IpAddr) -> bool {
        let later = self.0.partition_point(|range| range.network() <= address);
        self.0[..later].last().is_some_and(|range| range.contains(&address))
    }
}

impl PreparedPolicy {
    pub fn new(stored: Policy) -> Self {
        let [ingress, egress] = [&stored.ingress, &stored.egress].map(|rules| {
            (0..).zip(rules).map(|(position, rule)| Arc::new(PreparedRule::new(rule, position))).collect()
        });
        Self { stored, ingress, egress }
    }

    /// Returns whether the resolved rules contain addresses from one of these sets, rather than only the set's name.
    /// Such rules change when the set's members do.
    pub fn resolves_members(&self, sets: &BTreeSet<String>) -> bool {
        let narrows = |rule: &Arc<PreparedRule>| rule.narrowed_sets.iter().any(|(set, _)| sets.contains(set));
        let names_ports =
            |rule: &Arc<PreparedRule>| rule.has_named_ports() && rule.sets.iter().any(|set| sets.contains(set));
        self.ingress.iter().chain(&self.egress).any(narrows) || self.egress.iter().any(names_ports)
    }
}

impl PreparedRule {
    /// An invalid peer or port matches nothing. That is safe only in a rule that allows traffic, so a denial with an
    /// invalid part denies everything.
    fn new(stored: &Rule, position: u32) -> Self {
        let index = stored.index.unwrap_or(position);
        let denial = || Self { order: stored.order, name: stored.name.clone(), index, ..Self::default() };
        let allows = stored.action() == Action::Allow;
        let mut rule = Self { allows, passes: stored.pass && !allows, ..denial() };
        let mut is_valid = stored.ports.iter().all(is_valid_range)
            && stored.named_ports.iter().all(|port| port.protocol() != Protocol::Unrecognized);
        for peer in &stored.peers {
            match subtract(&peer.cidr, &peer.except) {
                Some(ranges) if peer.set.is_empty() => rule.ranges.0.extend(ranges),
                Some(ranges) => rule.narrowed_sets.push((peer.set.clone(), Block(ranges.collect()))),
                None if peer.cidr.is_empty() && !peer.set.is_empty() => rule.sets.push(peer.set.clone()),
                None => is_valid = false,
            }
        }
        if !is_valid && !rule.allows {
            return Self { ranges: Block(all_addresses().into()), ..denial() };
        }
        rule.ranges = Block(IpNet::aggregate(&rule.ranges.0));
        rule.ports = (!stored.all_ports).then(|| stored.ports.iter().copied().filter(is_valid_range).collect());
        rule.port_names = stored.named_ports.iter().map(|port| (port.protocol, port.name.clone())).collect();
        rule.port_names.sort();
        rule
    }

    /// Of the rules that match, the one for which this is lowest comes first. A denial wins a tie, and then a pass.
    pub fn precedence(&self) -> (u32, bool, bool) {
        (self.order, self.allows, self.passes)
    }

    pub fn has_named_ports(&self) -> bool {
        !self.port_names.is_empty()
    }

    /// Returns the numbers of the rule's named ports, on a pod that declares these ports.
    pub fn port_numbers(&self, declared: &[NamedPort]) -> impl Iterator<Item = PortRange> {
        let declared = if self.has_named_ports() { declared } else { &[] };
        let named = declared.iter().filter(|port| {
            self.port_names
                .binary_search_by_key(&(port.protocol, &port.name), |(protocol, name)| (*protocol, name))
                .is_ok()
        });
        let range = |port: &NamedPort| PortRange { protocol: port.protocol, first: port.number, last: port.number };
        named.map(range).filter(is_valid_range)
    }
}

pub fn all_addresses() -> [IpNet; 2] {
    [IpNet::V4(Default::default()), IpNet::V6(Default::default())]
}

fn is_valid_range(range: &PortRange) -> bool {
    range.protocol() != Protocol::Unrecognized && range.first <= range.last && range.last <= u16::MAX.into()
}
