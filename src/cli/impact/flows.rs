//! Compares what each group may do to each other group, before and after the change.
//!
//! There can be millions of pairs, so rules, their peers and sets of ports are all turned into numbers first, and a pair
//! is skipped unless the rules of one of its ends have changed.

use std::collections::BTreeMap;
use std::net::IpAddr;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use ipnet::IpNet;

use super::groups::Group;
use crate::client::{Direction, Firewall, Rule, Tier, allowed_ports, steps};
use crate::messages::v1::firewall_entry::{Pod, PortRange};
use crate::ports::Ports;

/// The same ports open and close from each group in `from` to each group in `to`.
pub struct Change {
    pub from: Vec<usize>,
    pub to: Vec<usize>,
    pub opens: Ports,
    pub closes: Ports,
}

/// An end is a pod's rules for one direction. Each is the number of its effect, and the number of its peers.
type End = Vec<(usize, usize)>;
/// This is what a rule does to a peer that it matches: its tier, whether it allows or passes, and its ports.
type Effect = (Tier, bool, bool, Option<Vec<PortRange>>);

#[derive(Default)]
struct Numbers {
    effects: IndexMap<Effect, Rule, RandomState>,
    /// Each of these has one bit for each group.
    peers: IndexSet<Vec<u64>, RandomState>,
    ports: IndexSet<Ports, RandomState>,
    /// This has the ports that each list of matching effects allows.
    outcomes: HashMap<Vec<usize>, usize>,
    matching: Vec<usize>,
}

/// This is one group in one state. An address outside the cluster has no rules.
#[derive(PartialEq)]
enum Ends {
    Missing,
    Outside,
    Pod { egress: End, ingress: End },
}

pub fn changes(firewalls: [&Firewall; 2], groups: &[Group]) -> Vec<Change> {
    let mut numbers = Numbers::default();
    let no_ports = numbers.ports.insert_full(Ports::default()).0;
    let all_ports = numbers.ports.insert_full(Ports::all()).0;
    let states = [0, 1].map(|state| numbers.ends(firewalls[state], groups, state));
    let has_changed = |group: usize, direction| match (&states[0][group], &states[1][group]) {
        (Ends::Pod { egress: one, .. }, Ends::Pod { egress: other, .. }) if direction == Direction::Egress => {
            one != other
        }
        (Ends::Pod { ingress: one, .. }, Ends::Pod { ingress: other, .. }) => one != other,
        (one, other) => one != other,
    };
    let everyone = Vec::from_iter(0..groups.len());
    let changed_receivers = Vec::from_iter((0..groups.len()).filter(|to| has_changed(*to, Direction::Ingress)));

    let mut differences = IndexSet::<(Ports, Ports), RandomState>::default();
    let mut difference_of = HashMap::default();
    let mut senders = IndexMap::<(usize, Vec<usize>), Vec<usize>, RandomState>::default();
    for from in 0..groups.len() {
        let mut receivers = BTreeMap::<usize, Vec<usize>>::new();
        for &to in if has_changed(from, Direction::Egress) { &everyone } else { &changed_receivers } {
            let [before, after] = states.each_ref().map(|ends| match (&ends[from], &ends[to]) {
                (Ends::Missing, _) | (_, Ends::Missing) | (Ends::Outside, Ends::Outside) => [no_ports; 2],
                (Ends::Outside, Ends::Pod { ingress, .. }) => [all_ports, numbers.allowed(ingress, from)],
                (Ends::Pod { egress, .. }, Ends::Outside) => [numbers.allowed(egress, to), all_ports],
                (Ends::Pod { egress, .. }, Ends::Pod { ingress, .. }) => {
                    [numbers.allowed(egress, to), numbers.allowed(ingress, from)]
                }
            });
            if before == after {
                continue;
            }
            let difference = *difference_of.entry((before, after)).or_insert_with(|| {
                let [before, after] =
                    [before, after].map(|[one, other]| numbers.ports[one].common_with(&numbers.ports[other]));
                (before != after).then(|| differences.insert_full((after.without(&before), before.without(&after))).0)
            });
            difference.into_iter().for_each(|difference| receivers.entry(difference).or_default().push(to));
        }
        receivers.into_iter().for_each(|row| senders.entry(row).or_default().push(from));
    }

    let is_one_pod = |list: &[usize]| matches!(list, [group] if groups[*group].pods.len() == 1);
    let mut changes = Vec::new();
    for ((difference, mut to), mut from) in senders {
        // Above, a group's pods were taken to reach each other as they reach others. A single pod always reaches itself.
        if is_one_pod(&to) {
            from.retain(|group| *group != to[0]);
        }
        if is_one_pod(&from) {
            to.retain(|group| *group != from[0]);
        }
        let (opens, closes) = differences[difference].clone();
        changes.extend((!from.is_empty() && !to.is_empty()).then_some(Change { from, to, opens, closes }));
    }
    changes
}

impl Numbers {
    fn ends(&mut self, firewall: &Firewall, groups: &[Group], state: usize) -> Vec<Ends> {
        let address_of = |(number, group): (usize, &Group)| Some((group.example[state]?.address, number));
        let by_address: BTreeMap<IpAddr, usize> = groups.iter().enumerate().filter_map(address_of).collect();
        let mut known_peers = HashMap::<(Vec<String>, Vec<IpNet>), usize>::default();
        let mut end = |pod: &Pod, direction| {
            let mut end = End::new();
            let is_self = |rule: &Rule| rule.policy.is_none() && rule.tier == Tier::Admin;
            for mut rule in firewall.rules(pod, direction).into_iter().filter(|rule| !is_self(rule)) {
                let peers = (std::mem::take(&mut rule.sets), std::mem::take(&mut rule.ranges));
                let peers = *known_peers.entry(peers).or_insert_with_key(|(sets, ranges)| {
                    let in_sets =
                        sets.iter().flat_map(|set| firewall.members(set)).filter_map(|each| by_address.get(&each));
                    let in_ranges =
                        ranges.iter().flat_map(|range| by_address.range(range.network()..=range.broadcast()));
                    let mut bits = vec![0; groups.len().div_ceil(64)];
                    in_sets
                        .chain(in_ranges.map(|(_, group)| group))
                        .for_each(|group| bits[group / 64] |= 1 << (group % 64));
                    self.peers.insert_full(bits).0
                });
                let effect = (rule.tier, rule.allows, rule.passes, rule.ports.clone());
                end.push((self.effects.insert_full(effect, rule).0, peers));
            }
            end
        };
        let ends = |group: &Group<'_>| match group.example[state].map(|example| example.pod) {
            None => Ends::Missing,
            Some(None) => Ends::Outside,
            Some(Some(pod)) => Ends::Pod { egress: end(pod, Direction::Egress), ingress: end(pod, Direction::Ingress) },
        };
        groups.iter().map(ends).collect()
    }

    /// Returns the number of the ports that one end allows for a group.
    fn allowed(&mut self, end: &End, peer: usize) -> usize {
        self.matching.clear();
        for (effect, peers) in end {
            if self.peers[*peers][peer / 64] >> (peer % 64) & 1 == 1 {
                self.matching.push(*effect);
            }
        }
        if let Some(ports) = self.outcomes.get(&self.matching) {
            return *ports;
        }
        let allowed = allowed_ports(&steps(self.matching.iter().map(|effect| &self.effects[*effect]), &Ports::all()));
        let ports = self.ports.insert_full(allowed).0;
        self.outcomes.insert(self.matching.clone(), ports);
        ports
    }
}
