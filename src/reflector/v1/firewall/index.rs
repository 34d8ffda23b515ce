//! Joins pods, namespaces and policies, and works out which keys each change touches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;

use foldhash::HashMap;
use slab::Slab;

use super::pod::Pod;
use super::policy::Compiled;
use super::restrict::restrict;
use super::selection::{Labels, NAME_LABEL, PodFacts, PodSelector, SetId};
use super::tokens::{self, LabelHash, TokenIndex};
use crate::config::Encoding;
use crate::keyspace::firewall::{NODES, PEERS, POLICIES};
use crate::keyspace::{Key, Value, split_id};
use crate::messages::decode;
use crate::messages::v1::firewall_entry::{self as message, Action, Entry};
use crate::messages::v1::{FirewallEntry, Metadata};
use crate::reflector::fields::part;
use crate::reflector::index::{Changes, NoKey};
use crate::reflector::join::{Handler, Join};
use crate::reflector::v1::address_owners::AddressOwners;
use crate::reflector::v1::kinds::convert_policy;
use crate::source::slim;

/// etcd takes a value of this size with its default settings.
const LARGEST_POLICY: usize = 1 << 20;

type Values = Vec<(Key, Option<Value>)>;

#[derive(Default)]
pub struct Firewall {
    encoding: Encoding,
    namespaces: HashMap<Rc<str>, Labels>,
    pods: Slab<Pod>,
    pod_numbers: HashMap<Rc<str>, usize>,
    pods_by_token: TokenIndex,
    owners: AddressOwners,
    groups: Slab<Group>,
    group_numbers: HashMap<SetId, usize>,
    groups_by_token: TokenIndex,
    policies: HashMap<Rc<str>, Policy>,
}

/// A selection that at least one policy uses, to select its own pods or its peers.
struct Group {
    id: SetId,
    selection: PodSelector,
    indexed_by: Box<[LabelHash]>,
    uses: Uses,
}

/// Each field counts the policies that use a group in one way.
#[derive(Clone, Copy, Default, PartialEq)]
struct Uses {
    subject: i32,
    ingress: i32,
    egress: i32,
    peers: i32,
}

struct Policy {
    key: Key,
    /// The policy adds these uses to these groups.
    uses: Box<[(usize, Uses)]>,
}

impl Uses {
    fn plus(self, other: Self, times: i32) -> Self {
        Self {
            subject: self.subject + times * other.subject,
            ingress: self.ingress + times * other.ingress,
            egress: self.egress + times * other.egress,
            peers: self.peers + times * other.peers,
        }
    }

    /// Returns the facts about a group that the entries of its pods depend on.
    fn as_entries_show(self) -> [bool; 3] {
        [self.subject > 0, self.ingress > 0, self.egress > 0]
    }
}

impl Join for Firewall {
    fn restrict(&self, stored: &[u8], wanted: &[u8]) -> Option<Value> {
        let entry = |value| decode::<FirewallEntry>(value).ok()?.entry;
        Some(self.encode(restrict(entry(stored)?, entry(wanted)?)?))
    }
}

/// A pod that cannot be read counts as deleted, because a pod without an entry is closed.
impl Handler<slim::Pod> for Firewall {
    fn apply(&mut self, id: &Rc<str>, pod: &slim::Pod, changes: &mut Changes) {
        let pod = Pod::new(id, pod);
        changes.no_key = Some(NoKey::Rule(match pod {
            Some(_) => "it is on no node yet",
            None => "it is on the host network, where policies do not apply",
        }));
        self.set_pod(id, pod, &mut changes.values);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_pod(id, None, &mut changes.values);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        self.pod_numbers.get(id).map(|number| self.keys(*number)).unwrap_or_default()
    }
}

/// A namespace that cannot be read counts as deleted, because its pods then meet no selector on its labels.
impl Handler<slim::Namespace> for Firewall {
    fn apply(&mut self, id: &Rc<str>, namespace: &slim::Namespace, changes: &mut Changes) {
        let metadata = part(&namespace.metadata);
        let labels = metadata.labels.iter().map(|(key, value)| (&**key, &**value));
        changes.no_key = Some(NoKey::Rule("a namespace has no key here; its labels choose the sets of its pods"));
        self.set_namespace(id, Some(Labels::new(labels.filter(|(key, _)| *key != NAME_LABEL))), &mut changes.values);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_namespace(id, None, &mut changes.values);
    }
}

impl Handler<slim::NetworkPolicy> for Firewall {
    fn apply(&mut self, id: &Rc<str>, policy: &slim::NetworkPolicy, changes: &mut Changes) {
        self.set_policy(id, Some(Compiled::new(id, &convert_policy(policy, Metadata::default()))), changes);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_policy(id, None, changes);
    }

    /// The policy may select any pod of its namespace, so it isolates them all.
    fn mark_unreadable(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set_policy(id, Some(Compiled::unreadable(id)), changes);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        Vec::from_iter(self.policies.get(id).map(|policy| policy.key.clone()))
    }
}

impl Firewall {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, ..Self::default() }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let counts =
            [self.namespaces.len(), self.pods.len(), self.groups.len(), self.group_numbers.len(), self.policies.len()];
        counts == [0; 5] && self.pods_by_token.is_empty() && self.groups_by_token.is_empty()
    }

    fn set_pod(&mut self, id: &Rc<str>, new: Option<Pod>, values: &mut Values) {
        let old = self.pod_numbers.get(id).copied();
        let both = old.map(|number| &self.pods[number]).into_iter().chain(&new);
        let addresses: Vec<_> = both.flat_map(|pod| pod.addresses.iter().copied()).collect();
        // An address may pass between this pod and another.
        let concerned = |index: &Self| {
            let owners = addresses.iter().filter_map(|address| index.owners.owner(*address));
            owners.chain([id]).filter_map(|id| index.pod_numbers.get(id).copied()).collect::<BTreeSet<_>>()
        };
        let mut touched = concerned(self);
        let old_keys = touched.iter().flat_map(|number| self.keys(*number)).collect();

        if let Some(number) = self.pod_numbers.remove(id) {
            touched.remove(&number);
            self.pods_by_token.remove(&self.tokens(number), number);
            let pod = self.pods.remove(number);
            self.owners.remove(&pod.id, &pod.addresses, pod.evidence);
        }
        if let Some(pod) = new {
            self.owners.insert(&pod.id, &pod.addresses, pod.evidence);
            let number = self.pods.insert(pod);
            self.pods_by_token.insert(&self.tokens(number), number);
            self.pod_numbers.insert(id.clone(), number);
        }
        touched.extend(concerned(self));
        self.rewrite(touched, old_keys, values);
    }

    fn set_namespace(&mut self, name: &Rc<str>, labels: Option<Labels>, values: &mut Values) {
        if self.namespaces.get(name) == labels.as_ref() {
            return;
        }
        let mut numbers = self.pods_by_token.find(&[tokens::of_namespace(name)]);
        numbers.retain(|number| split_id(&self.pods[*number].id).0 == &**name);
        let old_keys = numbers.iter().flat_map(|number| self.keys(*number)).collect();
        for number in &numbers {
            self.pods_by_token.remove(&self.tokens(*number), *number);
        }
        match labels {
            Some(labels) => self.namespaces.insert(name.clone(), labels),
            None => self.namespaces.remove(name),
        };
        for number in &numbers {
            self.pods_by_token.insert(&self.tokens(*number), *number);
        }
        self.rewrite(numbers, old_keys, values);
    }

    /// The keys are queued in this order: the peers, the policy, its pods, and the deletes of unused keys. So traffic
    /// that is allowed before and after the change is seldom denied during it.
    fn set_policy(&mut self, id: &Rc<str>, new: Option<Compiled>, changes: &mut Changes) {
        let old = self.policies.remove(id);
        if let Some(mut compiled) = new {
            let mut value = self.encode(Entry::Policy(compiled.message.clone()));
            if value.len() > LARGEST_POLICY {
                compiled.allow_nothing("its rules take more than 1 MiB, so it allows nothing; split it");
                value = self.encode(Entry::Policy(compiled.message.clone()));
            }
            let Compiled { subject, message, peers, lost } = compiled;
            let mut uses = Vec::new();
            for (set, selection) in peers {
                uses.push(self.add_use(set, selection, Uses { peers: 1, ..Uses::default() }, &mut changes.values));
            }
            let set = subject.id();
            let key = key(format!("{POLICIES}{set}/{}", split_id(id).1));
            changes.values.push((key.clone(), Some(value)));
            let ingress = message.isolates_ingress.into();
            let egress = message.isolates_egress.into();
            uses.push(self.add_use(set, subject, Uses { subject: 1, ingress, egress, peers: 0 }, &mut changes.values));
            self.policies.insert(id.clone(), Policy { key, uses: uses.into() });
            changes.lost.extend(lost);
        }
        if let Some(old) = old {
            if self.policies.get(id).is_none_or(|new| new.key != old.key) {
                changes.values.push((old.key, None));
            }
            for (group, uses) in old.uses.into_iter().rev() {
                self.set_uses(group, self.groups[group].uses.plus(uses, -1), &mut changes.values);
            }
        }
    }

    fn add_use(&mut self, id: SetId, selection: PodSelector, uses: Uses, values: &mut Values) -> (usize, Uses) {
        let number = *self.group_numbers.entry(id).or_insert_with(|| {
            let indexed_by = self.groups_by_token.rarest(&selection).into_boxed_slice();
            self.groups_by_token.insert(&indexed_by, self.groups.vacant_key());
            self.groups.insert(Group { id, selection, indexed_by, uses: Uses::default() })
        });
        self.set_uses(number, self.groups[number].uses.plus(uses, 1), values);
        (number, uses)
    }

    /// The keys of the group's pods change only if a count passes to or from zero.
    fn set_uses(&mut self, number: usize, uses: Uses, values: &mut Values) {
        let before = std::mem::replace(&mut self.groups[number].uses, uses);
        let group = &self.groups[number];
        let changes_members = (before.peers > 0) != (uses.peers > 0);
        let changes_entries = before.as_entries_show() != uses.as_entries_show();
        if changes_members || changes_entries {
            let candidates = self.pods_by_token.find(&self.pods_by_token.rarest(&group.selection));
            for pod in candidates.into_iter().filter(|pod| self.matches(group, *pod)) {
                if changes_members && let Some(member) = self.member(pod) {
                    values.push((self.member_key(group, pod), (uses.peers > 0).then_some(member)));
                }
                if changes_entries {
                    values.extend(self.entry(pod, &self.groups_of(pod)).map(|(key, value)| (key, Some(value))));
                }
            }
        }
        if uses == Uses::default() {
            let group = self.groups.remove(number);
            self.groups_by_token.remove(&group.indexed_by, number);
            self.group_numbers.remove(&group.id);
        }
    }

    /// Queues all keys of these pods, and deletes each of `old_keys` that is not among them.
    fn rewrite(&self, pods: impl IntoIterator<Item = usize>, old_keys: Vec<Key>, values: &mut Values) {
        let mut all: BTreeMap<_, _> = old_keys.into_iter().map(|key| (key, None)).collect();
        for pod in pods {
            all.extend(self.values(pod).into_iter().map(|(key, value)| (key, Some(value))));
        }
        // The order is reversed so that `sets/` is queued before `nodes/`.
        values.extend(all.into_iter().rev());
    }

    fn keys(&self, pod: usize) -> Vec<Key> {
        let mut keys = Vec::from_iter(self.entry_key(pod));
        if !self.owned_addresses(&self.pods[pod]).is_empty() {
            let sets = self.groups_of(pod).into_iter().filter(|group| group.uses.peers > 0);
            keys.extend(sets.map(|group| self.member_key(group, pod)));
        }
        keys
    }

    fn values(&self, pod: usize) -> Vec<(Key, Value)> {
        let groups = self.groups_of(pod);
        let mut values = Vec::from_iter(self.entry(pod, &groups));
        let mut sets = groups.iter().filter(|group| group.uses.peers > 0).peekable();
        if let Some(member) = sets.peek().and_then(|_| self.member(pod)) {
            values.extend(sets.map(|group| (self.member_key(group, pod), member.clone())));
        }
        values
    }

    /// Returns a pod's entry. `groups` are the groups that select the pod.
    fn entry(&self, number: usize, groups: &[&Group]) -> Option<(Key, Value)> {
        let key = self.entry_key(number)?;
        let pod = &self.pods[number];
        let mut policy_sets: Vec<_> =
            groups.iter().filter(|group| group.uses.subject > 0).map(|group| group.id).collect();
        policy_sets.sort();
        let default = |count: fn(Uses) -> i32| match groups.iter().any(|group| count(group.uses) > 0) {
            true => Action::Deny.into(),
            false => Action::Allow.into(),
        };
        let entry = message::Pod {
            name: pod.id.to_string(),
            uid: pod.uid.clone(),
            node: pod.node.clone(),
            ips: self.owned_addresses(pod),
            unconfirmed_ips: Vec::from_iter(
                pod.addresses.iter().filter(|address| !self.owns(pod, **address)).map(ToString::to_string),
            ),
            ports: pod.ports.to_vec(),
            policy_sets: policy_sets.iter().map(ToString::to_string).collect(),
            ingress_default: default(|uses| uses.ingress),
            egress_default: default(|uses| uses.egress),
        };
        Some((key, self.encode(Entry::Pod(entry))))
    }

    /// Returns `None` for a pod that is on no node.
    fn entry_key(&self, number: usize) -> Option<Key> {
        let pod = &self.pods[number];
        (!pod.node.is_empty()).then(|| key(format!("{NODES}{}/{}", pod.node, pod.id)))
    }

    /// Returns `None` for a pod without an address.
    fn member(&self, number: usize) -> Option<Value> {
        let pod = &self.pods[number];
        let ips = Some(self.owned_addresses(pod)).filter(|ips| !ips.is_empty())?;
        Some(self.encode(Entry::Member(message::Member { ips, ports: pod.ports.to_vec() })))
    }

    fn owned_addresses(&self, pod: &Pod) -> Vec<String> {
        pod.addresses.iter().filter(|address| self.owns(pod, **address)).map(ToString::to_string).collect()
    }

    fn owns(&self, pod: &Pod, address: IpAddr) -> bool {
        self.owners.owner(address) == Some(&pod.id)
    }

    fn member_key(&self, group: &Group, pod: usize) -> Key {
        key(format!("{PEERS}{}/{}", group.id, self.pods[pod].id))
    }

    fn encode(&self, entry: Entry) -> Value {
        // Encoding fails only for an enum number that has no name. Readers take an empty value as closed.
        self.encoding.encode(&FirewallEntry { entry: Some(entry) }).unwrap_or_default().into()
    }

    fn groups_of(&self, pod: usize) -> Vec<&Group> {
        let candidates = self.groups_by_token.find(&self.tokens(pod));
        candidates.into_iter().map(|group| &self.groups[group]).filter(|group| self.matches(group, pod)).collect()
    }

    fn matches(&self, group: &Group, pod: usize) -> bool {
        group.selection.matches(&self.candidate(pod), self.pods[pod].ports.iter().map(|port| &port.name))
    }

    fn tokens(&self, pod: usize) -> Vec<LabelHash> {
        tokens::of_pod(&self.candidate(pod))
    }

    fn candidate(&self, number: usize) -> PodFacts<'_> {
        let pod = &self.pods[number];
        let namespace = split_id(&pod.id).0;
        PodFacts { labels: &pod.labels, namespace, namespace_labels: self.namespaces.get(namespace) }
    }
}

fn key(text: String) -> Key {
    text.into_bytes().into()
}
