//! Keeps every ClusterNetworkPolicy, puts them in order, and turns them into rules.
//!
//! A rule that ksr cannot use fails closed as the API says: an `Accept` matches nothing, and a `Deny` or a `Pass` denies
//! everything. The limits are judged by the policies' text alone, so no tenant's pods can make a rule fail.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::budget::{BROAD, Budget};
use super::entries::{encode, policy_key};
use super::pods::Pods;
use super::policies::{InForce, PolicyChange};
use super::policy::EVERYWHERE;
use super::selector::{LabelOwner, PodSelector, Purpose};
use crate::config::{Encoding, FirewallLimits};
use crate::keyspace::Key;
use crate::keyspace::firewall::{ADMIN_ORDERS, BASELINE_ORDERS};
use crate::messages::v1::firewall_entry::{self as message, Entry, Peer};
use crate::reflector::cluster_policy::{self, Action, ClusterPolicy, PLURAL, Rule, Tier, Traffic};
use crate::reflector::index::Verdict;
use crate::status::{Excess, Limit};

/// The rules of each priority start at a multiple of this, so a change seldom alters the orders of another priority.
const ORDERS_PER_PRIORITY: u32 = 800;
const CLUSTER_BROAD: Limit = Limit { setting: "firewall.limits.cluster-broad-selectors", ..BROAD };
const FAILS_CLOSED: &str = "if the rule is an Accept it matches nothing, and otherwise it denies everything";

#[derive(Default)]
pub struct ClusterPolicies {
    policies: BTreeMap<Rc<str>, ClusterPolicy>,
    /// A Baseline policy is here once for each direction, because a pod may need only one of them.
    in_force: BTreeMap<(Rc<str>, Purpose), InForce>,
    over_limit: BTreeMap<Rc<str>, Excess>,
    pub has_changed: bool,
}

/// This is what putting the changed policies into force has done.
#[derive(Default)]
pub struct Admitted {
    pub changes: Vec<PolicyChange>,
    pub node_selectors: Vec<Rc<PodSelector>>,
    pub verdicts: Vec<Verdict>,
}

/// Turns the rules of one direction of one policy into messages.
struct Compiler<'a, 'b> {
    budget: &'a mut Budget<'b>,
    /// If this is false, the policy may apply to fewer pods, or later, than ksr assumes. So it must not allow anything.
    is_understood: bool,
    knows_nodes: bool,
    orders: Range<u32>,
    is_egress: bool,
    selectors: Vec<Rc<PodSelector>>,
    excess: Option<Excess>,
}

impl ClusterPolicies {
    pub fn set(&mut self, name: &Rc<str>, policy: Option<ClusterPolicy>) {
        match policy {
            Some(policy) => self.policies.insert(name.clone(), policy),
            None => self.policies.remove(name),
        };
        self.has_changed = true;
    }

    pub fn keys_of(&self, name: &str) -> Vec<Key> {
        let parts = self.in_force.iter().filter(|((other, _), _)| **other == *name);
        parts.map(|(_, part)| policy_key(&part.subject, name)).collect()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.policies.is_empty() && self.in_force.is_empty() && self.over_limit.is_empty()
    }

    /// Compiles all policies again, since one can change the orders and the limits of those after it.
    pub fn admit(&mut self, encoding: Encoding, limits: &FirewallLimits, knows_nodes: bool) -> Admitted {
        self.has_changed = false;
        let limits = FirewallLimits { broad_selectors: limits.cluster_broad_selectors, ..*limits };
        let no_pods = Pods::default();
        let mut budget = Budget::new(&limits, &no_pods, "");
        let place = |policy: &ClusterPolicy| {
            (*policy.tier.as_ref().unwrap_or(&Tier::Admin), *policy.priority.as_ref().unwrap_or(&0))
        };
        let mut policies = Vec::from_iter(&self.policies);
        policies.sort_by_key(|(_, policy)| place(policy));

        let mut admitted = Admitted::default();
        let mut in_force = BTreeMap::new();
        let mut over_limit = BTreeMap::new();
        let mut next_order = 0;
        for (name, policy) in policies {
            let (tier, priority) = place(policy);
            let orders = if tier == Tier::Admin { ADMIN_ORDERS } else { BASELINE_ORDERS };
            let first_order = (orders.start + priority * ORDERS_PER_PRIORITY).max(next_order).min(orders.end - 1);
            next_order = first_order + policy.ingress.len().max(policy.egress.len()) as u32;
            let mut parts = BTreeMap::<Purpose, (message::Policy, Vec<_>)>::new();
            for (is_egress, rules) in [(false, &policy.ingress), (true, &policy.egress)] {
                let mut compiler = Compiler {
                    budget: &mut budget,
                    is_understood: policy.is_understood(),
                    knows_nodes,
                    orders: first_order..orders.end - 1,
                    is_egress,
                    selectors: Vec::new(),
                    excess: None,
                };
                let rules = compiler.rules(rules);
                if let Some(excess) = compiler.excess {
                    over_limit.entry(name.clone()).or_insert(excess);
                }
                let purpose = match tier {
                    _ if rules.is_empty() => continue,
                    Tier::Admin => Purpose::Admin,
                    Tier::Baseline if is_egress => Purpose::BaselineEgress,
                    Tier::Baseline => Purpose::BaselineIngress,
                };
                let (message, peers) = parts.entry(purpose).or_default();
                *(if is_egress { &mut message.egress } else { &mut message.ingress }) = rules;
                for selector in compiler.selectors {
                    let list = if selector.purpose.is_for_nodes() { &mut admitted.node_selectors } else { &mut *peers };
                    list.push(selector);
                }
            }
            for (purpose, (message, mut peers)) in parts {
                peers.sort_by_key(|selector| selector.id);
                peers.dedup_by_key(|selector| selector.id);
                let subject = pod_selector(policy.subject.as_ref().unwrap_or(&Default::default()), purpose).finish();
                let value = encode(encoding, Entry::Policy(message::Policy { name: name.to_string(), ..message }));
                let part = InForce { subject, isolates_ingress: false, isolates_egress: false, peers, value };
                in_force.insert((name.clone(), purpose), part);
            }
        }

        let mut before = std::mem::replace(&mut self.in_force, in_force);
        for (part, new) in &self.in_force {
            let old = before.remove(part);
            if old.as_ref() != Some(new) {
                admitted.changes.push(PolicyChange {
                    id: part.0.clone(),
                    old: old.map(Box::new),
                    new: Some(new.clone()),
                });
            }
        }
        let removed = before.into_iter().map(|((id, _), old)| PolicyChange { id, old: Some(old.into()), new: None });
        admitted.changes.extend(removed);
        for id in self.over_limit.keys().chain(over_limit.keys()) {
            admitted.verdicts.push(Verdict { kind: PLURAL, id: id.clone(), excess: over_limit.get(id).copied() });
        }
        self.over_limit = over_limit;
        admitted
    }
}

impl Compiler<'_, '_> {
    fn rules(&mut self, rules: &[Rule]) -> Vec<message::Rule> {
        let mut messages = Vec::new();
        for (index, rule) in (0..).zip(rules) {
            let order = (self.orders.start + index).min(self.orders.end);
            let action = match rule.action {
                Action::Accept if !self.is_understood => continue,
                Action::Pass if !self.is_understood => Action::Deny,
                action => action,
            };
            // Rules that have run out of orders would be applied in the wrong order.
            let traffic = rule.traffic.as_ref().ok().filter(|_| order < self.orders.end);
            let parts = match traffic.and_then(|traffic| self.matching(traffic, action)) {
                Some(parts) => parts,
                None if action == Action::Accept => continue,
                None => {
                    let peers = EVERYWHERE.map(|cidr| Peer { cidr: cidr.to_owned(), ..Peer::default() }).into();
                    vec![message::Rule { peers, all_ports: true, ..with_action(Action::Deny) }]
                }
            };
            for part in parts {
                let index = (index as usize != messages.len()).then_some(index);
                messages.push(message::Rule { order, name: rule.name.clone(), index, ..part });
            }
        }
        messages
    }

    /// Returns rules that match the traffic, or `None` if there cannot be any.
    fn matching(&mut self, traffic: &Traffic, action: Action) -> Option<Vec<message::Rule>> {
        if !self.knows_nodes && !traffic.nodes.is_empty() {
            return None;
        }
        let (for_pods, for_nodes) = match action {
            Action::Accept => (Purpose::Allowed, Purpose::AllowedNodes),
            _ => (Purpose::Denied, Purpose::DeniedNodes),
        };
        let mut selectors = Vec::new();
        let mut peer = |mut selector: PodSelector, cidr: String| {
            if selector.has_all_pods() {
                selector.purpose = Purpose::Allowed;
            }
            let selector = selector.finish();
            let set = selector.set_name();
            selectors.push(selector);
            Peer { set, cidr, except: Vec::new() }
        };
        let pods = || traffic.pods.iter().map(|pods| pod_selector(pods, for_pods));
        let networks = || traffic.networks.iter().map(ToString::to_string);
        let empty = with_action(action);
        let mut rules = Vec::new();

        // As in a NetworkPolicy, the named ports of an egress rule get a rule of their own, whose peers are all pods.
        let (own_names, peers_names) =
            if self.is_egress { (&[][..], &traffic.named_ports[..]) } else { (&traffic.named_ports[..], &[][..]) };
        if peers_names.is_empty() || !traffic.ports.is_empty() {
            let mut peers = Vec::from_iter(pods().map(|selector| peer(selector, String::new())));
            for nodes in &traffic.nodes {
                let mut selector = PodSelector { purpose: for_nodes, ..PodSelector::default() };
                selector.require(LabelOwner::Pod, nodes);
                peers.push(peer(selector, String::new()));
            }
            peers.extend(networks().map(|cidr| Peer { cidr, ..Peer::default() }));
            let all_ports = traffic.ports.is_empty() && traffic.named_ports.is_empty();
            let (ports, named_ports) = (traffic.ports.clone(), own_names.to_vec());
            rules.push(message::Rule { peers, all_ports, ports, named_ports, ..empty.clone() });
        }
        if !peers_names.is_empty() {
            let mut names = Vec::from_iter(peers_names.iter().map(|port| port.name.clone()));
            names.sort();
            names.dedup();
            let with_names = |selector| PodSelector { port_names: names.as_slice().into(), ..selector };
            let any_pod = || with_names(PodSelector { purpose: for_pods, ..PodSelector::default() });
            let mut peers = Vec::from_iter(pods().map(|selector| peer(with_names(selector), String::new())));
            peers.extend(networks().map(|cidr| peer(any_pod(), cidr)));
            rules.push(message::Rule { peers, named_ports: peers_names.to_vec(), ..empty });
        }

        selectors.sort_by_key(|selector| selector.id);
        selectors.dedup_by_key(|selector| selector.id);
        if let Err(excess) = self.budget.charge(&selectors, traffic.networks.len()) {
            let limit = if excess.limit == BROAD { CLUSTER_BROAD } else { excess.limit };
            self.excess.get_or_insert(Excess { limit, remark: FAILS_CLOSED, ..excess });
            return None;
        }
        self.selectors.extend(selectors);
        Some(rules)
    }
}

fn with_action(action: Action) -> message::Rule {
    let stored = if action == Action::Accept { message::Action::Allow } else { message::Action::Deny };
    message::Rule { action: stored.into(), pass: action == Action::Pass, ..Default::default() }
}

fn pod_selector(pods: &cluster_policy::Pods, purpose: Purpose) -> PodSelector {
    let mut selector = PodSelector { purpose, ..PodSelector::default() };
    selector.require(LabelOwner::Namespace, &pods.namespaces);
    selector.require(LabelOwner::Pod, &pods.pods);
    selector
}
