//! Indexes a firewall by address, so that a packet's verdict takes a few lookups and no allocation.
//!
//! No rule is resolved here, so a change to one pod, policy or member touches only that entry.

use std::cell::LazyCell;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::fast::{FixedState, RandomState};
use imbl::GenericHashMap;
use imbl::shared_ptr::DefaultSharedPtr;

use super::prepared::{PreparedPolicy, PreparedRule};
use super::rules::{Direction, Tier, contains_port};
use crate::client::accessors::addresses;
use crate::messages::v1::Protocol;
use crate::messages::v1::firewall_entry::{Action, Member, NamedPort, Pod};

type HashMap<K, V> = GenericHashMap<K, V, RandomState, DefaultSharedPtr>;

/// Every peer's mask has this bit, and so has the mask of each rule with address ranges.
const ANY_ADDRESS: u64 = 1;

#[derive(Clone, Debug, Default)]
pub struct PacketIndex {
    /// This has the pods that report each address.
    pods: HashMap<IpAddr, Arc<[LocalPod]>>,
    /// This has the rules of each set of policies, for ingress and for egress.
    rules: HashMap<Arc<str>, [Arc<[IndexedRule]>; 2]>,
    peers: HashMap<IpAddr, Peer>,
}

#[derive(Clone, Debug)]
struct LocalPod {
    entry: Arc<Pod>,
    addresses: Vec<IpAddr>,
}

/// The span and the mask rule out most packets without a look at the rule itself.
#[derive(Debug)]
struct IndexedRule {
    port_span: RangeInclusive<u16>,
    set_mask: u64,
    rule: Arc<PreparedRule>,
}

#[derive(Clone, Debug)]
struct Peer {
    set_mask: u64,
    /// These are the sets that have the address, sorted by name, each with the member that has it.
    memberships: Arc<[Membership]>,
}

type Membership = (Arc<str>, Arc<Member>);

struct Packet<'a> {
    direction: Direction,
    pod: &'a Pod,
    peer: IpAddr,
    set_mask: u64,
    memberships: &'a [Membership],
    protocol: Protocol,
    port: u16,
}

impl PacketIndex {
    pub fn allows(&self, local: IpAddr, direction: Direction, peer: IpAddr, protocol: Protocol, port: u16) -> bool {
        let Some([pod]) = self.pods.get(&local).map(Arc::as_ref) else { return false };
        if pod.addresses.contains(&peer) {
            return true;
        }
        // The peer is looked up only once a rule's ports may match.
        let packet = LazyCell::new(|| {
            let found = self.peers.get(&peer);
            let set_mask = found.map_or(ANY_ADDRESS, |found| found.set_mask);
            let memberships = found.map_or(&[][..], |found| &found.memberships);
            Packet { direction, pod: &pod.entry, peer, set_mask, memberships, protocol, port }
        });
        let mut first_by_tier: [Option<&PreparedRule>; Tier::Default as usize] = Default::default();
        for rules in pod.entry.policy_sets.iter().filter_map(|set| self.rules.get(set.as_str())) {
            for indexed in rules[direction as usize].iter() {
                if !indexed.port_span.contains(&port) || indexed.set_mask & packet.set_mask == 0 {
                    continue;
                }
                let rule = &*indexed.rule;
                let first = &mut first_by_tier[Tier::of(rule.order) as usize];
                if first.is_none_or(|first| rule.precedence() < first.precedence()) && packet.matches(rule) {
                    *first = Some(rule);
                }
            }
        }
        match first_by_tier.into_iter().flatten().find(|rule| !rule.passes) {
            Some(rule) => rule.allows,
            None if direction == Direction::Ingress => pod.entry.ingress_default() == Action::Allow,
            None => pod.entry.egress_default() == Action::Allow,
        }
    }

    pub fn replace_pod(&mut self, old: Option<&Arc<Pod>>, new: Option<&Arc<Pod>>) {
        for address in old.into_iter().chain(new).flat_map(|pod| pod.ip_addrs()) {
            let mut pods = self.pods.remove(&address).map(|pods| pods.to_vec()).unwrap_or_default();
            pods.retain(|pod| !is_either(&pod.entry, old, new));
            let new = new.map(|pod| LocalPod { entry: pod.clone(), addresses: pod.ip_addrs().collect() });
            pods.extend(new.filter(|pod| pod.addresses.contains(&address)));
            if !pods.is_empty() {
                self.pods.insert(address, pods.into());
            }
        }
    }

    pub fn set_policies<'a>(&mut self, set: &str, policies: impl Iterator<Item = &'a Arc<PreparedPolicy>>) {
        let mut ingress = Vec::new();
        let mut egress = Vec::new();
        for policy in policies {
            ingress.extend(policy.ingress.iter().map(IndexedRule::new));
            egress.extend(policy.egress.iter().map(IndexedRule::new));
        }
        if ingress.is_empty() && egress.is_empty() {
            self.rules.remove(set);
        } else {
            self.rules.insert(set.into(), [ingress.into(), egress.into()]);
        }
    }

    pub fn replace_member(&mut self, set: &Arc<str>, old: Option<&Arc<Member>>, new: Option<&Arc<Member>>) {
        for address in old.into_iter().chain(new).flat_map(|member| addresses(&member.ips)) {
            let mut memberships = self.peers.remove(&address).map(|peer| peer.memberships.to_vec()).unwrap_or_default();
            memberships.retain(|(_, member)| !is_either(member, old, new));
            if let Some(member) = new.filter(|member| addresses(&member.ips).any(|each| each == address)) {
                let position = memberships.partition_point(|(other, _)| other < set);
                memberships.insert(position, (set.clone(), member.clone()));
            }
            if !memberships.is_empty() {
                let set_mask = memberships.iter().fold(ANY_ADDRESS, |mask, (set, _)| mask | bit_of(set));
                self.peers.insert(address, Peer { set_mask, memberships: memberships.into() });
            }
        }
    }
}

impl IndexedRule {
    fn new(rule: &Arc<PreparedRule>) -> Self {
        let port_span = match &rule.ports {
            Some(ranges) if !rule.has_named_ports() => {
                let first = ranges.iter().map(|range| range.first as u16).min();
                let last = ranges.iter().map(|range| range.last as u16).max();
                first.unwrap_or_default()..=last.unwrap_or_default()
            }
            _ => 0..=u16::MAX,
        };
        let mut set_mask = if rule.ranges.0.is_empty() { 0 } else { ANY_ADDRESS };
        for set in rule.sets.iter().chain(rule.narrowed_sets.iter().map(|(set, _)| set)) {
            set_mask |= bit_of(set);
        }
        Self { port_span, set_mask, rule: rule.clone() }
    }
}

impl Packet<'_> {
    fn matches(&self, rule: &PreparedRule) -> bool {
        let is_port = |range: &_| contains_port(range, self.protocol, self.port);
        let names_port = |declared: &[NamedPort]| rule.port_numbers(declared).any(|range| is_port(&range));
        let has_number = rule.ports.as_ref().is_none_or(|ranges| ranges.iter().any(is_port));
        if has_number || (self.direction == Direction::Ingress && names_port(&self.pod.ports)) {
            return rule.ranges.contains(self.peer) || self.is_member(rule, |_| true);
        }
        // A port's name is looked up on the destination, which in egress is the peer.
        self.direction == Direction::Egress
            && rule.has_named_ports()
            && self.is_member(rule, |member| names_port(&member.ports))
    }

    /// Returns whether one of the rule's sets has the peer, as a member for which `holds` is true.
    fn is_member(&self, rule: &PreparedRule, holds: impl Fn(&Member) -> bool) -> bool {
        let is_in = |set: &str| {
            let start = self.memberships.partition_point(|(other, _)| **other < *set);
            self.memberships[start..].iter().take_while(|(other, _)| **other == *set).any(|(_, member)| holds(member))
        };
        rule.sets.iter().any(|set| is_in(set))
            || rule.narrowed_sets.iter().any(|(set, block)| block.contains(self.peer) && is_in(set))
    }
}

/// Returns a set's bit in a mask. Sets can share a bit, which only costs a look at a rule that does not match.
fn bit_of(set: &str) -> u64 {
    2 << (FixedState::default().hash_one(set) % 63)
}

fn is_either<T>(entry: &Arc<T>, old: Option<&Arc<T>>, new: Option<&Arc<T>>) -> bool {
    old.into_iter().chain(new).any(|other| Arc::ptr_eq(entry, other))
}
