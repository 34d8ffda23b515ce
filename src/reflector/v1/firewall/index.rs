//! Takes the firewall's three inputs from the engine.
//!
//! A pod or a namespace changes its keys at once. A policy is only noted, and the flush at the end of the engine's step
//! decides which policies fit the limits, and puts those into force.

use std::rc::Rc;
use std::time::Duration;

use super::entries::{encode, policy_key};
use super::labels::Labels;
use super::matcher::Matcher;
use super::pods::Pod;
use super::policies::Policies;
use super::restrict::restrict;
use crate::config::{Encoding, FirewallLimits};
use crate::keyspace::{Key, Value, split_id};
use crate::messages::decode;
use crate::messages::v1::{FirewallEntry, Metadata};
use crate::reflector::fields::part;
use crate::reflector::index::{Changes, Flush, Flushed, NoKey, Verdict};
use crate::reflector::join::{Handler, Join};
use crate::reflector::v1::kinds::convert_policy;
use crate::source::slim;
use crate::status::Limit;

const LABELS: Limit = Limit { setting: "firewall.limits.labels", measure: "labels" };
/// All limits are checked on each tick, and sooner after this many tries of a pod or new selectors.
const WORK_BETWEEN_CHECKS: usize = 20_000;

pub struct Firewall {
    matcher: Matcher,
    policies: Policies,
    max_labels: usize,
}

impl Firewall {
    pub fn new(encoding: Encoding, limits: FirewallLimits) -> Self {
        let matcher = Matcher { encoding, ..Matcher::default() };
        Self { matcher, policies: Policies::new(encoding, limits), max_labels: limits.labels }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.matcher.pods.is_empty() && self.matcher.sets.is_empty() && self.policies.is_empty()
    }

    #[cfg(test)]
    pub fn tries(&self) -> usize {
        self.matcher.tries
    }

    /// Adds the verdict on an object that has this many labels. Returns whether it is within the limit.
    fn check_labels(&self, kind: &'static str, id: &Rc<str>, labels: usize, changes: &mut Changes) -> bool {
        let excess = LABELS.check(labels, self.max_labels).err();
        changes.verdicts.push(Verdict { kind, id: id.clone(), excess });
        excess.is_none()
    }

    fn set_pod(&mut self, id: &Rc<str>, pod: Option<Pod>, labels: usize, changes: &mut Changes) {
        let is_within_limit = self.check_labels("pods", id, labels, changes);
        let pod = if is_within_limit { pod } else { pod.map(Pod::refused) };
        if self.matcher.set_pod(id, pod, &mut changes.values) {
            self.policies.note_changed_pods(split_id(id).0);
        }
    }

    fn set_namespace(&mut self, name: &Rc<str>, metadata: Option<&slim::Metadata>, changes: &mut Changes) {
        let count = metadata.map_or(0, |metadata| metadata.labels.len());
        let is_within_limit = self.check_labels("namespaces", name, count, changes);
        let labels = metadata.filter(|_| is_within_limit).map(|metadata| Labels::of_namespace(&metadata.labels));
        self.matcher.set_namespace(name, labels, &mut changes.values);
        self.policies.note_changed_pods(name);
    }
}

impl Join for Firewall {
    fn flush(&mut self, flush: Flush, now: Duration) -> Flushed {
        let recounts_pods =
            flush == Flush::Everything || self.matcher.tries + self.policies.new_selector_count() > WORK_BETWEEN_CHECKS;
        if recounts_pods {
            self.matcher.tries = 0;
        }
        let mut changes = Changes::default();
        let mut policies = Vec::new();
        if recounts_pods || flush == Flush::AfterEvents {
            policies =
                self.policies.admit(recounts_pods, &self.matcher.pods, &self.matcher.sets, &mut changes.verdicts);
        }
        let mut flushed = self.matcher.flush(&policies, now);
        flushed.extend((!changes.verdicts.is_empty()).then(|| (Rc::default(), changes)));
        flushed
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
        changes.lost.extend(self.policies.insert(id, Some(&policy), &self.matcher.sets));
    }

    fn delete(&mut self, id: &Rc<str>, _: &mut Changes) {
        self.policies.remove(id);
    }

    /// The policy may select any pod of its namespace, so it isolates them all.
    fn mark_unreadable(&mut self, id: &Rc<str>, _: &mut Changes) {
        self.policies.insert(id, None, &self.matcher.sets);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        Vec::from_iter(self.policies.in_force(id).map(|policy| policy_key(policy.subject.id, id)))
    }
}
