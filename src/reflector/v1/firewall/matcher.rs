//! Matches pods against the policies in force, and works out which keys each change touches.

use std::rc::Rc;
use std::time::Duration;

use super::entries::{Values, member_key, member_value, parse_member_key, pod_key, pod_value, policy_key};
use super::label_index;
use super::labels::Labels;
use super::pods::{Pod, Pods};
use super::policies::{InForce, PolicyChange};
use super::scans::Scans;
use super::selector::PodSelector;
use super::sets::{Sets, Uses};
use crate::config::Encoding;
use crate::keyspace::{Key, Value, split_id};
use crate::reflector::index::{Changes, Flushed};

/// One flush visits this many pods, which takes a few milliseconds. In tests, even a tiny set takes several flushes.
const VISITS_PER_FLUSH: usize = if cfg!(test) { 3 } else { 4096 };
/// After this many visits, a scan makes way for that of another namespace.
const VISITS_PER_TURN: usize = VISITS_PER_FLUSH.div_ceil(8);

#[derive(Default)]
pub struct Matcher {
    pub encoding: Encoding,
    pub pods: Pods,
    pub sets: Sets,
    pub scans: Scans,
    /// This counts how often a changed pod has been tried against a selector. The caller resets it.
    pub tries: usize,
    /// A cluster-wide policy may select a pod by its namespace's labels, so the pod is closed until those are known.
    pub needs_namespaces: bool,
}

/// Collects the results of the changed policies of one namespace.
struct NamespaceChange {
    namespace: Rc<str>,
    values: Values,
    /// The entries of these pods must be written again.
    pods: Vec<u32>,
}

impl Matcher {
    /// Adds, replaces or deletes a pod. Returns whether that can change what any selector costs.
    pub fn set_pod(&mut self, id: &str, new: Option<Pod>, values: &mut Values) -> bool {
        let both = self.pods.number(id).map(|number| &self.pods[number]).into_iter().chain(&new);
        let addresses: Vec<_> = both.flat_map(|pod| pod.addresses.iter().copied()).collect();
        // An address may pass between this pod and another.
        let owners = |pods: &Pods| Vec::from_iter(addresses.iter().filter_map(|address| pods.owner(*address)));
        let mut touched = owners(&self.pods);

        let (number, old) = match new.map(|pod| self.pods.insert(pod)) {
            Some((number, old)) => (Some(number), old),
            None => (None, self.pods.remove(id)),
        };
        if let Some(number) = number {
            self.match_pod(number, old.as_ref());
        }
        let new = number.map(|number| &self.pods[number]);
        if let Some(old) = &old {
            self.delete_members(old, &old.sets, new.map_or(&[], |new| &new.sets), values);
            values.extend(pod_key(old).filter(|_| new.is_none_or(|new| new.node != old.node)).map(|key| (key, None)));
        }
        let costs_the_same =
            old.as_ref().zip(new).is_some_and(|(old, new)| old.labels == new.labels && old.differs_only_in_labels(new));

        touched.extend(owners(&self.pods).into_iter().chain(number));
        touched.retain(|number| self.pods.contains(*number));
        touched.sort_unstable();
        touched.dedup();
        touched.into_iter().for_each(|number| self.write_pod(number, values));
        !costs_the_same
    }

    pub fn set_namespace(&mut self, name: &Rc<str>, labels: Option<Labels>, values: &mut Values) {
        let opens_or_closes = self.needs_namespaces && self.pods.knows_namespace(name) != labels.is_some();
        for number in self.pods.set_namespace(name, labels) {
            let old_sets = std::mem::take(&mut self.pods[number].sets);
            self.match_pod(number, None);
            let pod = &self.pods[number];
            if pod.sets != old_sets || opens_or_closes {
                self.delete_members(pod, &old_sets, &pod.sets, values);
                self.write_pod(number, values);
            }
        }
    }

    /// Puts the changed policies, which are sorted by id, into force, and then does one slice of the queued scans.
    ///
    /// The keys are queued in this order: the new peers, the policies, and their pods. The old peers follow in a later
    /// flush. So even a released client, which shows each write, seldom denies what is allowed before and after.
    pub fn flush(&mut self, policies: &[PolicyChange], now: Duration, room: usize) -> Flushed {
        let by_namespace = || policies.chunk_by(|one, other| split_id(&one.id).0 == split_id(&other.id).0);
        let mut started = Vec::new();
        for policies in by_namespace() {
            let namespace = split_id(&policies[0].id).0.into();
            let mut change = NamespaceChange { namespace, values: Vec::new(), pods: Vec::new() };
            for PolicyChange { id, new, .. } in policies {
                let Some(new) = new else { continue };
                change.values.push((policy_key(&new.subject, id), Some(new.value.clone())));
                self.add_uses(new, 1, &mut change, now);
            }
            started.push(change);
        }
        let mut flushed = self.scan_a_slice(room);
        for (policies, mut change) in by_namespace().zip(started) {
            let mut old_keys = Vec::new();
            for PolicyChange { id, old, new } in policies {
                let Some(old) = old else { continue };
                self.add_uses(old, -1, &mut change, now);
                if new.as_ref().is_none_or(|new| new.subject.id != old.subject.id) {
                    old_keys.push((policy_key(&old.subject, id), None));
                }
            }
            change.pods.sort_unstable();
            change.pods.dedup();
            change.values.extend(change.pods.iter().filter_map(|number| self.entry(*number)).chain(old_keys));
            flushed.push((change.namespace, Changes { values: change.values, ..Changes::default() }));
        }
        flushed
    }

    /// Returns whether a set that a rule names is not full yet, and readers must wait for it.
    pub fn is_filling(&self) -> bool {
        self.scans.iter().any(|scan| {
            let set = &self.sets[scan.set];
            set.uses.peers > 0 && (!scan.is_overdue || set.may_deny())
        })
    }

    /// Returns whether this is the key of a member that a scan has yet to reach.
    pub fn awaits_scan(&self, key: &[u8]) -> bool {
        let value = || {
            let (set, pod) = parse_member_key(key)?;
            let set = self.sets.get(set).filter(|set| set.scans > 0)?;
            let pod = Some(&self.pods[self.pods.number(pod)?]).filter(|pod| self.pods.is_match(&set.selector, pod))?;
            member_value(self.encoding, &self.pods, set, pod)
        };
        !self.scans.is_empty() && value().is_some()
    }

    pub fn keys_of_pod(&self, id: &str) -> Vec<Key> {
        let Some(pod) = self.pods.number(id).map(|number| &self.pods[number]) else { return Vec::new() };
        let sets = pod.sets.iter().map(|number| &self.sets[*number]).filter(|set| set.has_member_keys);
        pod_key(pod).into_iter().chain(sets.map(|set| member_key(&set.selector, &pod.id))).collect()
    }

    /// Works out which sets a pod is in. If its earlier state is given, only the sets that may differ are tried.
    fn match_pod(&mut self, number: u32, old: Option<&Pod>) {
        let pod = &self.pods[number];
        let facts = self.pods.facts(pod);
        let mut sets = match old.filter(|old| old.differs_only_in_labels(pod)) {
            Some(old) if old.labels == pod.labels => {
                self.pods[number].sets = old.sets.clone();
                return;
            }
            Some(old) => {
                let hashes = label_index::of_relabelled_pod(&facts, old.labels.changed_keys(&pod.labels));
                let mut sets = self.sets.candidates(&hashes);
                sets.extend(&old.sets);
                sets.sort_unstable();
                sets.dedup();
                sets
            }
            None => self.sets.candidates(&label_index::of_pod(&facts)),
        };
        self.tries += sets.len();
        sets.retain(|set| self.sets[*set].is_used() && self.pods.is_match(&self.sets[*set].selector, pod));
        sets.iter().for_each(|set| self.sets[*set].has_had_members = true);
        self.pods[number].sets = sets[..].into();
    }

    /// Queues the delete of a pod's key in each set that it has left.
    fn delete_members(&self, pod: &Pod, old_sets: &[u32], new_sets: &[u32], values: &mut Values) {
        let left = old_sets.iter().filter(|set| new_sets.binary_search(set).is_err()).map(|set| &self.sets[*set]);
        values.extend(left.filter(|set| set.has_member_keys).map(|set| (member_key(&set.selector, &pod.id), None)));
    }

    /// Queues a pod's key in each of its sets, and then its entry.
    fn write_pod(&mut self, number: u32, values: &mut Values) {
        self.pods[number].member.take();
        let pod = &self.pods[number];
        for set in pod.sets.iter().map(|set| &self.sets[*set]).filter(|set| set.has_member_keys) {
            values.push((member_key(&set.selector, &pod.id), member_value(self.encoding, &self.pods, set, pod)));
        }
        values.extend(self.entry(number));
    }

    fn entry(&self, number: u32) -> Option<(Key, Option<Value>)> {
        let pod = &self.pods[number];
        let is_closed = self.needs_namespaces && !self.pods.knows_namespace(pod.namespace());
        Some((pod_key(pod)?, Some(pod_value(self.encoding, &self.pods, &self.sets, pod, is_closed))))
    }

    /// Adds a policy's uses to its sets if `times` is 1, and takes them away if it is -1.
    fn add_uses(&mut self, policy: &InForce, times: i32, change: &mut NamespaceChange, now: Duration) {
        let cluster_wide_peers = policy.subject.purpose.is_cluster_subject().into();
        let as_peers = Uses { peers: 1, cluster_wide_peers, ..Uses::default() };
        let ingress = policy.isolates_ingress.into();
        let as_subject = Uses { subject: 1, ingress, egress: policy.isolates_egress.into(), ..Uses::default() };
        let peers = policy.peers.iter().map(|selector| (selector, as_peers));
        for (selector, uses) in peers.chain([(&policy.subject, as_subject)]) {
            self.add_use(selector, Uses::default().plus(uses, times), change, now);
        }
    }

    /// The keys of a set's pods change only if one of its counts passes to or from zero.
    fn add_use(&mut self, selector: &Rc<PodSelector>, uses: Uses, change: &mut NamespaceChange, now: Duration) {
        let number = self.sets.find_or_insert(selector);
        let set = &mut self.sets[number];
        let before = set.uses;
        set.uses = before.plus(uses, 1);
        if (before.peers > 0) != (set.uses.peers > 0) && !set.is_scan_queued {
            set.is_scan_queued = true;
            set.has_member_keys = true;
            set.scans += 1;
            self.scans.push(&change.namespace, number, now);
        }
        // Isolation cannot wait for a scan. It concerns one namespace's own pods, so that namespace's limit bounds it.
        if before.subject_flags() != set.uses.subject_flags() {
            for pod in self.pods.candidates(selector) {
                change.pods.extend(self.visit(number, pod, &mut change.values).then_some(pod));
            }
        }
        self.sets.remove_if_unused(number);
    }

    /// The slice produces at most `room` keys.
    fn scan_a_slice(&mut self, mut room: usize) -> Flushed {
        let mut flushed = Vec::new();
        let mut visits = 0;
        while visits < VISITS_PER_FLUSH
            && room > 0
            && let Some(mut scan) = self.scans.pop()
        {
            let set = &mut self.sets[scan.set];
            let pods = scan.pods.get_or_insert_with(|| {
                set.is_scan_queued = false;
                if set.is_used() || set.has_had_members { self.pods.candidates(&set.selector) } else { Vec::new() }
            });
            let mut changes = Changes::default();
            let turn = pods.len().min(VISITS_PER_TURN.div_ceil(set.selector.weight())).min(room);
            // A scan with no pods is free, so that scans cannot pile up while a policy is edited again and again.
            visits += turn * set.selector.weight();
            for pod in pods.drain(..turn) {
                // A pod that has come since the scan started has been matched already, and one more visit is harmless.
                if self.pods.contains(pod) {
                    self.visit(scan.set, pod, &mut changes.values);
                }
            }
            room -= changes.values.len();
            flushed.extend((turn > 0).then(|| (scan.namespace.clone(), changes)));
            if !pods.is_empty() {
                self.scans.put_back(scan);
                continue;
            }
            let set = &mut self.sets[scan.set];
            set.scans -= 1;
            set.has_member_keys = set.scans > 0 || set.uses.peers > 0;
            self.sets.remove_if_unused(scan.set);
        }
        flushed
    }

    /// Brings one pod's membership of one set up to date. Returns whether the pod is in the set, or was.
    fn visit(&mut self, set_number: u32, number: u32, values: &mut Values) -> bool {
        let set = &mut self.sets[set_number];
        let is_member = set.is_used() && self.pods.is_match(&set.selector, &self.pods[number]);
        set.has_had_members |= is_member;
        let sets = &mut self.pods[number].sets;
        match (sets.binary_search(&set_number), is_member) {
            (Err(_), false) => return false,
            (Err(position), true) => sets.insert(position, set_number),
            (Ok(position), false) => _ = sets.remove(position),
            (Ok(_), true) => {}
        }
        if set.has_member_keys {
            let pod = &self.pods[number];
            let value = if is_member { member_value(self.encoding, &self.pods, set, pod) } else { None };
            values.push((member_key(&set.selector, &pod.id), value));
        }
        true
    }
}
