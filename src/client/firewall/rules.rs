//! Resolves a pod's policies into one ordered list of rules, in which named ports have become numbers.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use ipnet::IpNet;

use super::prepared::{Block, PreparedPolicy, PreparedRule, all_addresses};
use crate::client::accessors::addresses;
use crate::keyspace::firewall::NETWORK_POLICY_ORDER;
use crate::messages::v1::Protocol;
use crate::messages::v1::firewall_entry::{self as stored, Action, Member, Peer, Pod, Policy, PortRange};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Ingress,
    Egress,
}

/// A pod's rules come in these tiers, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// This tier has the rule that lets a pod reach itself, and the ClusterNetworkPolicies of the `Admin` tier.
    Admin,
    NetworkPolicy,
    Baseline,
    /// This tier has only the last rule, which matches everything.
    Default,
}

impl Tier {
    pub(super) fn of(order: u32) -> Self {
        match order.cmp(&NETWORK_POLICY_ORDER) {
            Ordering::Less => Self::Admin,
            Ordering::Equal => Self::NetworkPolicy,
            Ordering::Greater => Self::Baseline,
        }
    }
}

/// A rule matches traffic whose peer is in one of `sets` or `ranges`, and whose destination port is in `ports`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rule {
    /// The rule comes from this policy, named as `namespace/name`, or as `name` if it is cluster-wide. The field is `None`
    /// for the first rule, which lets a pod reach itself, and for the last rule, which is the pod's default.
    pub policy: Option<String>,
    /// The policy has the rule at this index of its `ingress` or `egress`, and may give it this name.
    pub index: u32,
    pub name: String,
    pub tier: Tier,
    pub allows: bool,
    /// Traffic that matches skips the rest of this tier. `allows` is then false, so an agent that ignores this field
    /// denies the traffic, and never allows too much.
    pub passes: bool,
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
        self.ports.as_ref().is_none_or(|ranges| ranges.iter().any(|range| contains_port(range, protocol, port)))
    }

    fn for_all_ports(tier: Tier, allows: bool, ranges: impl IntoIterator<Item = IpNet>) -> Self {
        Self {
            policy: None,
            index: 0,
            name: String::new(),
            tier,
            allows,
            passes: false,
            sets: Vec::new(),
            ranges: IpNet::aggregate(&ranges.into_iter().collect()),
            ports: None,
        }
    }
}

pub fn contains_port(range: &PortRange, protocol: Protocol, port: u16) -> bool {
    range.protocol == protocol as i32 && (range.first..=range.last).contains(&port.into())
}

/// Given the rules that match a connection, returns the one that decides, and those that passed the connection on.
pub fn decide<'a>(matching: impl Iterator<Item = &'a Rule>) -> (Option<&'a Rule>, Vec<&'a Rule>) {
    let mut passed_by = Vec::<&Rule>::new();
    for rule in matching {
        match passed_by.last() {
            Some(pass) if pass.tier == rule.tier => {}
            _ if rule.passes => passed_by.push(rule),
            _ => return (Some(rule), passed_by),
        }
    }
    (None, passed_by)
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

pub fn resolve<'a>(
    pod: &Pod,
    policies: impl Iterator<Item = &'a PreparedPolicy>,
    direction: Direction,
    members: Members,
) -> Vec<Rule> {
    let mut all = Vec::new();
    for policy in policies {
        let rules = if direction == Direction::Ingress { &policy.ingress } else { &policy.egress };
        all.extend(rules.iter().map(|rule| (&policy.stored.name, rule)));
    }
    all.sort_by_key(|(name, rule)| (rule.precedence(), *name));

    let mut rules = vec![Rule::for_all_ports(Tier::Admin, true, addresses(&pod.ips).map(IpNet::from))];
    for (name, rule) in all {
        let tier = Tier::of(rule.order);
        let PreparedRule { index, allows, passes, .. } = **rule;
        let new = |sets, ranges, ports| Rule {
            policy: Some(name.clone()),
            index,
            name: rule.name.clone(),
            tier,
            allows,
            passes,
            sets,
            ranges,
            ports,
        };
        let mut ports = rule.ports.clone();
        if direction == Direction::Ingress {
            ports.iter_mut().for_each(|ports| ports.extend(rule.port_numbers(&pod.ports)));
        } else {
            for ((protocol, number), ranges) in by_destination_port(rule, members) {
                let port = PortRange { protocol, first: number, last: number };
                rules.push(new(Vec::new(), IpNet::aggregate(&ranges), Some(vec![port])));
            }
        }
        if ports.as_ref().is_none_or(|ports| !ports.is_empty()) {
            rules.push(new(rule.sets.clone(), ranges(rule, members), ports));
        }
    }
    let default = if direction == Direction::Ingress { pod.ingress_default() } else { pod.egress_default() };
    rules.push(Rule::for_all_ports(Tier::Default, default == Action::Allow, all_addresses()));
    rules.retain(|rule| rule.sets.len() + rule.ranges.len() > 0);
    rules
}

/// Resolves an egress rule's named ports on each peer, and returns the peers' addresses by protocol and port number.
fn by_destination_port(rule: &PreparedRule, members: Members) -> BTreeMap<(i32, u32), Vec<IpNet>> {
    let mut by_port = BTreeMap::<_, Vec<_>>::new();
    let whole_sets = rule.sets.iter().map(|set| (set, None));
    let narrowed_sets = rule.narrowed_sets.iter().map(|(set, block)| (set, Some(block)));
    for (set, block) in whole_sets.chain(narrowed_sets).filter(|_| rule.has_named_ports()) {
        for member in members(set) {
            for port in rule.port_numbers(&member.ports) {
                by_port.entry((port.protocol, port.first)).or_default().extend(within(member, block));
            }
        }
    }
    by_port
}

fn ranges(rule: &PreparedRule, members: Members) -> Vec<IpNet> {
    let mut ranges = rule.ranges.0.clone();
    if rule.narrowed_sets.is_empty() {
        return ranges;
    }
    for (set, block) in &rule.narrowed_sets {
        ranges.extend(members(set).into_iter().flat_map(|member| within(member, Some(block))));
    }
    IpNet::aggregate(&ranges)
}

fn within(member: &Member, block: Option<&Block>) -> impl Iterator<Item = IpNet> {
    addresses(&member.ips).filter(move |address| block.is_none_or(|block| block.contains(*address))).map(IpNet::from)
}
