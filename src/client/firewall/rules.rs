//! Resolves a pod's policies into one ordered list of rules. Named ports become numbers, and `except` ranges are
//! subtracted from their blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::client::accessors::addresses;
use crate::messages::v1::Protocol;
use crate::messages::v1::firewall_entry::{self as stored, Action, Member, NamedPort, Peer, Pod, Policy, PortRange};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Ingress,
    Egress,
}

/// A rule matches traffic whose peer is in one of `sets` or `ranges`, and whose destination port is in `ports`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rule {
    /// The rule comes from this policy, named as `namespace/name`. The field is `None` for the first rule, which lets a
    /// pod reach itself, and for the last rule, which is the pod's default.
    pub policy: Option<String>,
    pub allows: bool,
    /// `Firewall::members` returns the addresses in each of these sets. Many rules share one set.
    pub sets: Vec<String>,
    /// The ranges do not overlap.
    pub ranges: Vec<IpNet>,
    /// `None` stands for every port of every protocol.
    pub ports: Option<Vec<PortRange>>,
}

/// This function returns the members of a set.
pub type Members<'a> = &'a dyn Fn(&str) -> Vec<&'a Member>;

impl Rule {
    pub(crate) fn has_port(&self, protocol: Protocol, port: u16) -> bool {
        let has = |range: &PortRange| range.protocol() == protocol && (range.first..=range.last).contains(&port.into());
        self.ports.as_ref().is_none_or(|ranges| ranges.iter().any(has))
    }

    fn for_all_ports(allows: bool, ranges: impl IntoIterator<Item = IpNet>) -> Self {
        Self {
            policy: None,
            allows,
            sets: Vec::new(),
            ranges: IpNet::aggregate(&ranges.into_iter().collect()),
            ports: None,
        }
    }
}

fn all_addresses() -> [IpNet; 2] {
    [IpNet::V4(Default::default()), IpNet::V6(Default::default())]
}

/// Returns the substitute for a policy that cannot be decoded. It denies everything, because the real policy may be a
/// denial.
pub fn denying_all(name: &str) -> Policy {
    let peers = all_addresses().map(|range| Peer { cidr: range.to_string(), ..Peer::default() }).into();
    let rules = vec![stored::Rule { action: Action::Deny.into(), peers, all_ports: true, ..Default::default() }];
    Policy {
        name: name.to_owned(),
        isolates_ingress: true,
        isolates_egress: true,
        ingress: rules.clone(),
        egress: rules,
    }
}

/// Returns whether the policy's resolved rules contain addresses from one of these sets, rather than only the set's
/// name. Such rules change when the set's members do.
pub fn resolves_members(policy: &Policy, sets: &BTreeSet<String>) -> bool {
    let narrows = |rule: &stored::Rule| rule.peers.iter().any(|peer| sets.contains(&peer.set) && !peer.cidr.is_empty());
    let names_ports =
        |rule: &stored::Rule| !rule.named_ports.is_empty() && rule.peers.iter().any(|peer| sets.contains(&peer.set));
    policy.ingress.iter().chain(&policy.egress).any(narrows) || policy.egress.iter().any(names_ports)
}

pub fn resolve<'a>(
    pod: &Pod,
    policies: impl Iterator<Item = &'a Policy>,
    direction: Direction,
    members: Members,
) -> Vec<Rule> {
    let mut all = Vec::new();
    for policy in policies {
        let rules = if direction == Direction::Ingress { &policy.ingress } else { &policy.egress };
        all.extend(rules.iter().map(|rule| (rule.order, rule.action() == Action::Allow, &policy.name, rule)));
    }
    all.sort_by_key(|(order, allows, name, _)| (*order, *allows, *name));

    let mut rules = vec![Rule::for_all_ports(true, addresses(&pod.ips).map(IpNet::from))];
    for (_, allows, name, rule) in all {
        let new = |sets, ranges, ports| Rule {
            policy: Some(name.clone()),
            allows,
            sets,
            ranges: IpNet::aggregate(&ranges),
            ports,
        };
        if !allows && !is_understood(rule) {
            rules.push(new(Vec::new(), all_addresses().into(), None));
            continue;
        }
        let mut ports: Vec<_> = rule.ports.iter().copied().filter(is_valid).collect();
        if direction == Direction::Ingress {
            ports.extend(numbers(&rule.named_ports, &pod.ports));
        } else {
            for ((protocol, number), ranges) in by_destination_port(rule, members) {
                rules.push(new(Vec::new(), ranges, Some(vec![PortRange { protocol, first: number, last: number }])));
            }
        }
        let (sets, ranges) = peers(rule, members);
        rules.push(new(sets, ranges, (!rule.all_ports).then_some(ports)));
    }
    let default = if direction == Direction::Ingress { pod.ingress_default() } else { pod.egress_default() };
    rules.push(Rule::for_all_ports(default == Action::Allow, all_addresses()));
    rules.retain(|rule| {
        rule.sets.len() + rule.ranges.len() > 0 && rule.ports.as_ref().is_none_or(|ports| !ports.is_empty())
    });
    rules
}

/// Returns whether every peer and port of the rule is valid. An invalid part matches nothing, which is safe only in a
/// rule that allows traffic.
fn is_understood(rule: &stored::Rule) -> bool {
    let is_readable = |peer: &Peer| match peer.cidr.is_empty() {
        true => !peer.set.is_empty(),
        false => peer.except.iter().chain([&peer.cidr]).all(|range| range.parse::<IpNet>().is_ok()),
    };
    rule.peers.iter().all(is_readable)
        && rule.ports.iter().all(is_valid)
        && rule.named_ports.iter().all(|port| port.protocol() != Protocol::Unrecognized)
}

fn is_valid(range: &PortRange) -> bool {
    range.protocol() != Protocol::Unrecognized && range.first <= range.last && range.last <= u16::MAX.into()
}

/// Returns the numbers of the named ports on a pod that declares the ports in `declared`.
fn numbers(names: &[NamedPort], declared: &[NamedPort]) -> impl Iterator<Item = PortRange> {
    let is_named =
        |port: &&NamedPort| names.iter().any(|each| each.name == port.name && each.protocol == port.protocol);
    let range = |port: &NamedPort| PortRange { protocol: port.protocol, first: port.number, last: port.number };
    declared.iter().filter(is_named).map(range).filter(is_valid)
}

/// Resolves an egress rule's named ports on each peer, and returns the peers' addresses by protocol and port number.
fn by_destination_port(rule: &stored::Rule, members: Members) -> BTreeMap<(i32, u32), Vec<IpNet>> {
    let mut by_port = BTreeMap::<_, Vec<_>>::new();
    for peer in rule.peers.iter().filter(|_| !rule.named_ports.is_empty()) {
        let ranges = ranges(peer);
        for member in members(&peer.set) {
            for port in numbers(&rule.named_ports, &member.ports) {
                by_port.entry((port.protocol, port.first)).or_default().extend(within(member, &ranges));
            }
        }
    }
    by_port
}

fn peers(rule: &stored::Rule, members: Members) -> (Vec<String>, Vec<IpNet>) {
    let mut sets = Vec::new();
    let mut all = Vec::new();
    for peer in &rule.peers {
        match (peer.set.is_empty(), peer.cidr.is_empty()) {
            (true, true) => {}
            (false, true) => sets.push(peer.set.clone()),
            (true, false) => all.extend(ranges(peer)),
            (false, false) => {
                let ranges = ranges(peer);
                all.extend(members(&peer.set).into_iter().flat_map(|member| within(member, &ranges)));
            }
        }
    }
    (sets, all)
}

fn within(member: &Member, ranges: &[IpNet]) -> impl Iterator<Item = IpNet> {
    let is_within = |address: &IpAddr| ranges.iter().any(|range| range.contains(address));
    addresses(&member.ips).filter(is_within).map(IpNet::from)
}

/// Returns a peer's CIDR minus its `except` ranges. The result covers every address if the peer has no CIDR, and is
/// empty if any range cannot be parsed.
fn ranges(peer: &Peer) -> Vec<IpNet> {
    if peer.cidr.is_empty() {
        return all_addresses().into();
    }
    let holes = peer.except.iter().map(|hole| hole.parse::<IpNet>()).collect::<Result<Vec<_>, _>>();
    let (Ok(range), Ok(holes)) = (peer.cidr.parse::<IpNet>(), holes) else { return Vec::new() };
    let mut whole = Vec::new();
    let mut unsure = vec![(range.trunc(), holes)];
    while let Some((range, mut holes)) = unsure.pop() {
        if holes.iter().any(|hole| hole.contains(&range)) {
            continue;
        }
        holes.retain(|hole| range.contains(hole));
        match range.subnets(range.prefix_len() + 1) {
            Ok(halves) if !holes.is_empty() => unsure.extend(halves.map(|half| (half, holes.clone()))),
            _ => whole.push(range),
        }
    }
    whole
}
