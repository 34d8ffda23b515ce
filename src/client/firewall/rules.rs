//! Resolves a pod's policies into one ordered list, with no names of ports and no holes in ranges.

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

/// Matches traffic whose peer is in one of the sets or ranges, and whose destination is one of the ports.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rule {
    /// `namespace/name`. `None` for the first rule, which lets a pod reach itself, and for the last.
    pub policy: Option<String>,
    pub allows: bool,
    /// `Firewall::members` has their addresses. Many rules share one set.
    pub sets: Vec<String>,
    /// They do not overlap.
    pub ranges: Vec<IpNet>,
    /// `None` for every port of every protocol.
    pub ports: Option<Vec<PortRange>>,
}

/// The members of a set.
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

fn everywhere() -> [IpNet; 2] {
    [IpNet::V4(Default::default()), IpNet::V6(Default::default())]
}

/// Stands in for a policy that cannot be read, which may be a denial.
pub fn denying_all(name: &str) -> Policy {
    let peers = everywhere().map(|range| Peer { cidr: range.to_string(), ..Peer::default() }).into();
    let rules = vec![stored::Rule { action: Action::Deny.into(), peers, all_ports: true, ..Default::default() }];
    Policy {
        name: name.to_owned(),
        isolates_ingress: true,
        isolates_egress: true,
        ingress: rules.clone(),
        egress: rules,
    }
}

/// Whether its resolved rules hold the addresses of one of these sets, and not just the set's name.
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
            rules.push(new(Vec::new(), everywhere().into(), None));
            continue;
        }
        let mut ports: Vec<_> = rule.ports.iter().copied().filter(is_sound).collect();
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
    rules.push(Rule::for_all_ports(default == Action::Allow, everywhere()));
    rules.retain(|rule| {
        rule.sets.len() + rule.ranges.len() > 0 && rule.ports.as_ref().is_none_or(|ports| !ports.is_empty())
    });
    rules
}

/// What is not understood matches nothing, which is safe only in a rule that allows.
fn is_understood(rule: &stored::Rule) -> bool {
    let is_readable = |peer: &Peer| match peer.cidr.is_empty() {
        true => !peer.set.is_empty(),
        false => peer.except.iter().chain([&peer.cidr]).all(|range| range.parse::<IpNet>().is_ok()),
    };
    rule.peers.iter().all(is_readable)
        && rule.ports.iter().all(is_sound)
        && rule.named_ports.iter().all(|port| port.protocol() != Protocol::Unrecognized)
}

fn is_sound(range: &PortRange) -> bool {
    range.protocol() != Protocol::Unrecognized && range.first <= range.last && range.last <= u16::MAX.into()
}

/// What the names stand for on a pod that declares these ports.
fn numbers(names: &[NamedPort], declared: &[NamedPort]) -> impl Iterator<Item = PortRange> {
    let is_named =
        |port: &&NamedPort| names.iter().any(|each| each.name == port.name && each.protocol == port.protocol);
    let range = |port: &NamedPort| PortRange { protocol: port.protocol, first: port.number, last: port.number };
    declared.iter().filter(is_named).map(range).filter(is_sound)
}

/// For each protocol and number, the peers on which one of the rule's names stands for it.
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
    let (mut sets, mut all) = (Vec::new(), Vec::new());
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

/// A peer's range without its holes. Everywhere if it has no range, and nowhere if that cannot be read.
fn ranges(peer: &Peer) -> Vec<IpNet> {
    if peer.cidr.is_empty() {
        return everywhere().into();
    }
    let holes = peer.except.iter().map(|hole| hole.parse::<IpNet>()).collect::<Result<Vec<_>, _>>();
    let (Ok(range), Ok(holes)) = (peer.cidr.parse::<IpNet>(), holes) else { return Vec::new() };
    let (mut whole, mut unsure) = (Vec::new(), vec![(range.trunc(), holes)]);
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
