//! Takes the firewall's inputs from the engine.
//!
//! A pod, a namespace or a node changes its keys at once. A policy is only noted, and the flush at the end of the engine's step
//! decides which policies fit the limits, and puts those into force.

use std::rc::Rc;
use std::time::Duration;

use super::cluster_policies::{Admitted, ClusterPolicies};
use super::entries::{encode, may_deny, member_key, policy_key};
use super::labels::Labels;
use super::matcher::Matcher;
use super::nodes::{Node, Nodes};
use super::pods::Pod;
use super::policies::Policies;
use super::restrict::restrict;
use super::selector::PodSelector;
use crate::config::{Encoding, FirewallLimits};
use crate::keyspace::{Key, Value, split_id};
use crate::messages::decode;
use crate::messages::v1::{FirewallEntry, Metadata};
use crate::reflector::cluster_policy::ClusterPolicy;
use crate::reflector::fields::part;
use crate::reflector::index::{Changes, Flush, Flushed, NoKey, Verdict};
use crate::reflector::join::{Handler, Join};
use crate::reflector::v1::kinds::convert_policy;
use crate::source::{Json, slim};
use crate::status::Limit;

const LABELS: Limit = Limit { setting: "firewall.limits.labels", measure: "labels" };
/// All limits are checked on each tick, and sooner after this many tries of a pod or new selectors.
const WORK_BETWEEN_CHECKS: usize = 20_000;
/// A change waits for at most this long while another change's sets are filled.
const LONGEST_WAIT_FOR_SETS: Duration = Duration::from_secs(1);
/// The report on a cluster-wide policy names this many of its problems, each in this many bytes.
const PROBLEMS_SHOWN: usize = 3;
const PROBLEM_BYTES: usize = 300;

pub struct Firewall {
    matcher: Matcher,
    policies: Policies,
    cluster_policies: ClusterPolicies,
    nodes: Nodes,
    limits: FirewallLimits,
    /// With cluster-wide policies, a stored denial may name the set of all pods, whose keys have this prefix.
    all_pods_prefix: Option<Key>,
    /// A set that readers must wait for was not full at the last flush.
    is_filling: bool,
    /// This many objects have changed since the keys were last consistent.
    unfinished_changes: usize,
    /// Since this time, one of those changes may have waited for the sets of another.
    waiting_since: Option<Duration>,
}

impl Firewall {
    pub fn new(encoding: Encoding, limits: FirewallLimits, has_cluster_policies: bool) -> Self {
        Self {
            matcher: Matcher { encoding, needs_namespaces: has_cluster_policies, ..Matcher::default() },
            policies: Policies::new(encoding, limits),
            cluster_policies: ClusterPolicies::default(),
            nodes: Nodes::default(),
            limits,
            all_pods_prefix: has_cluster_policies.then(|| member_key(&PodSelector::default().finish(), "")),
            is_filling: false,
            unfinished_changes: 0,
            waiting_since: None,
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let Self { matcher, policies, cluster_policies, nodes, .. } = self;
        matcher.pods.is_empty()
            && matcher.sets.is_empty()
            && policies.is_empty()
            && cluster_policies.is_empty()
            && nodes.is_empty()
    }

    /// This must be called before a policy is changed, and for each change to another object that a rule could notice.
    fn count_change(&mut self) {
        self.unfinished_changes = if self.is_consistent() { 1 } else { self.unfinished_changes + 1 };
    }

    /// Finds out whether readers must still wait for a set. Another change may be a revocation, which cannot wait long.
    fn check_sets(&mut self, now: Duration) {
        if self.waiting_since.take_if(|since| now >= *since + LONGEST_WAIT_FOR_SETS).is_some() {
            self.matcher.scans.mark_overdue();
        }
        self.is_filling = self.matcher.is_filling();
        let has_waiting_change = self.is_filling && self.unfinished_changes > 1;
        self.waiting_since = self.waiting_since.or(Some(now)).filter(|_| has_waiting_change);
    }

    fn set_node(&mut self, name: &Rc<str>, node: Option<Node>, is_readable: bool, changes: &mut Changes) {
        self.nodes.set_node(name, node, &mut changes.values);
        if !changes.values.is_empty() {
            self.count_change();
        }
        let unreadable = &mut self.nodes.unreadable;
        let has_changed = if is_readable { unreadable.remove(name) } else { unreadable.insert(name.clone()) };
        self.cluster_policies.has_changed |= has_changed;
    }

    #[cfg(test)]
    pub fn tries(&self) -> usize {
        self.matcher.tries
    }

    /// Adds the verdict on an object that has this many labels. Returns whether it is within the limit.
    fn check_labels(&self, kind: &'static str, id: &Rc<str>, labels: usize, changes: &mut Changes) -> bool {
        let excess = LABELS.check(labels, self.limits.labels).err();
        changes.verdicts.push(Verdict { kind, id: id.clone(), excess });
        excess.is_none()
    }

    fn set_pod(&mut self, id: &Rc<str>, pod: Option<Pod>, labels: usize, changes: &mut Changes) {
        let is_within_limit = self.check_labels("pods", id, labels, changes);
        let pod = if is_within_limit { pod } else { pod.map(Pod::refused) };
        if !self.matcher.pods.has(id, pod.as_ref()) {
            self.count_change();
        }
        if self.matcher.set_pod(id, pod, &mut changes.values) {
            self.policies.note_changed_pods(split_id(id).0);
        }
    }

    fn set_namespace(&mut self, name: &Rc<str>, metadata: Option<&slim::Metadata>, changes: &mut Changes) {
        let count = metadata.map_or(0, |metadata| metadata.labels.len());
        let is_within_limit = self.check_labels("namespaces", name, count, changes);
        let labels = metadata.filter(|_| is_within_limit).map(|metadata| Labels::of_namespace(&metadata.labels));
        self.matcher.set_namespace(name, labels, &mut changes.values);
        if !changes.values.is_empty() {
            self.count_change();
        }
        self.policies.note_changed_pods(name);
    }
}

impl Join for Firewall {
    fn flush(&mut self, flush: Flush, now: Duration, room: usize) -> Flushed {
        let recounts_pods =
            flush == Flush::Everything || self.matcher.tries + self.policies.new_selector_count() > WORK_BETWEEN_CHECKS;
        if recounts_pods {
            self.matcher.tries = 0;
        }
        let mut changes = Changes::default();
        let mut policies = Vec::new();
        if recounts_pods || flush != Flush::WhileListing {
            policies =
                self.policies.admit(recounts_pods, &self.matcher.pods, &self.matcher.sets, &mut changes.verdicts);
        }
        if self.cluster_policies.has_changed && flush != Flush::WhileListing {
            let knows_nodes = self.nodes.unreadable.is_empty();
            let Admitted { changes: cluster_wide, node_selectors, verdicts } =
                self.cluster_policies.admit(self.matcher.encoding, &self.limits, knows_nodes);
            self.nodes.set_selectors(node_selectors, &mut changes.values);
            changes.verdicts.extend(verdicts);
            policies.extend(cluster_wide);
        }
        let mut flushed = self.matcher.flush(&policies, now, room);
        if !changes.verdicts.is_empty() || !changes.values.is_empty() {
            flushed.insert(0, (Rc::default(), changes));
        }
        if flush == Flush::UntilConsistent {
            self.matcher.scans.mark_overdue();
            while self.matcher.is_filling() {
                flushed.extend(self.matcher.flush(&[], now, usize::MAX));
            }
        }
        self.check_sets(now);
        flushed
    }

    fn is_consistent(&self) -> bool {
        !self.is_filling && !self.policies.has_changed() && !self.cluster_policies.has_changed
    }

    fn may_deny(&self, key: &[u8]) -> bool {
        may_deny(key) || self.all_pods_prefix.as_ref().is_some_and(|prefix| key.starts_with(prefix))
    }

    fn unfinished_since(&self) -> Option<Duration> {
        self.matcher.scans.oldest()
    }

    fn may_yet_produce(&self, key: &[u8]) -> bool {
        self.matcher.awaits_scan(key)
    }

    fn restrict(&self, stored: &[u8], wanted: &[u8]) -> Option<Value> {
        let entry = |value| decode::<FirewallEntry>(value).ok()?.entry;
        Some(encode(self.matcher.encoding, restrict(entry(stored)?, entry(wanted)?)?))
    }
}

/// A pod that cannot be read counts as deleted, because a pod without an entry is closed.
impl Handler<slim::Pod> for Firewall {
    fn apply(&mut self, id: &Rc<str>, source: &slim::Pod, changes: &mut Changes) {
        let pod = Pod::new(id, source, &mut changes.lost);
        changes.no_key = Some(NoKey::Rule(match pod {
            Some(_) => "it is on no node yet",
            None => "it is on the host network, where policies do not apply",
        }));
        self.set_pod(id, pod, part(&source.metadata).labels.len(), changes);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_pod(id, None, 0, changes);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        self.matcher.keys_of_pod(id)
    }
}

/// A namespace that cannot be read counts as deleted, because its pods then meet no selector on its labels.
impl Handler<slim::Namespace> for Firewall {
    fn apply(&mut self, id: &Rc<str>, namespace: &slim::Namespace, changes: &mut Changes) {
        changes.no_key = Some(NoKey::Rule("a namespace has no key here; its labels choose the sets of its pods"));
        self.set_namespace(id, Some(&part(&namespace.metadata)), changes);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_namespace(id, None, changes);
    }
}

impl Handler<slim::NetworkPolicy> for Firewall {
    fn apply(&mut self, id: &Rc<str>, policy: &slim::NetworkPolicy, changes: &mut Changes) {
        let policy = convert_policy(policy, Metadata::default());
        self.count_change();
        changes.lost.extend(self.policies.insert(id, Some(&policy), &self.matcher.sets).into_iter().map(Into::into));
    }

    fn delete(&mut self, id: &Rc<str>, _: &mut Changes) {
        self.count_change();
        self.policies.remove(id);
    }

    /// The policy may select any pod of its namespace, so it isolates them all.
    fn mark_unreadable(&mut self, id: &Rc<str>, _: &mut Changes) {
        self.count_change();
        self.policies.insert(id, None, &self.matcher.sets);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        Vec::from_iter(self.policies.in_force(id).map(|policy| policy_key(&policy.subject, id)))
    }
}

impl Handler<slim::Node> for Firewall {
    fn apply(&mut self, id: &Rc<str>, node: &slim::Node, changes: &mut Changes) {
        changes.no_key = Some(NoKey::Rule("it is in no set of nodes that a cluster-wide policy names"));
        self.set_node(id, Node::new(self.matcher.encoding, node), true, changes);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_node(id, None, true, changes);
    }

    fn mark_unreadable(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_node(id, None, false, changes);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        self.nodes.keys_of(id)
    }
}

/// The objects are ClusterNetworkPolicies.
impl Handler<Json> for Firewall {
    const IS_OPTIONAL: bool = true;

    fn apply(&mut self, id: &Rc<str>, json: &Json, changes: &mut Changes) {
        let Ok(object) = serde_json::from_slice(&json.bytes) else {
            changes.lost.push("it cannot be read, so it denies everything for every pod".into());
            return Handler::<Json>::mark_unreadable(self, id, changes);
        };
        let policy = ClusterPolicy::read(&object);
        for problem in policy.problems().iter().take(PROBLEMS_SHOWN) {
            changes.lost.push(problem[..problem.floor_char_boundary(PROBLEM_BYTES)].to_owned().into());
        }
        if !changes.lost.is_empty() {
            changes.lost.push("the rule or policy fails closed".into());
        }
        changes.no_key = Some(NoKey::Rule("it has no rule that matches anything"));
        self.count_change();
        self.cluster_policies.set(id, Some(policy));
    }

    fn delete(&mut self, id: &Rc<str>, _: &mut Changes) {
        self.count_change();
        self.cluster_policies.set(id, None);
    }

    /// The policy may deny anything for any pod. A rule with no fields does just that.
    fn mark_unreadable(&mut self, id: &Rc<str>, _: &mut Changes) {
        self.count_change();
        let unknown = serde_json::json!({"spec": {"ingress": [{}], "egress": [{}]}});
        self.cluster_policies.set(id, Some(ClusterPolicy::read(&unknown)));
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        self.cluster_policies.keys_of(id)
    }
}
