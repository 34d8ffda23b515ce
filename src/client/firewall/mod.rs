//! Holds one node's pods, with the policies that select them and the peers that those policies name.

mod explanation;
mod prepared;
mod rules;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use explanation::Example;
pub use explanation::{Explanation, allowed_ports, steps};
use ipnet::IpNet;
use prepared::PreparedPolicy;
pub use rules::{Direction, Rule, Tier};

use super::accessors::addresses;
use super::batch::{Batch, Undecodable};
use super::follower::Edit;
use super::scope::{Links, Scope};
use super::table::AnyTable;
use crate::etcd::KeyRange;
use crate::keyspace::ClusterPrefix;
use crate::keyspace::firewall::{FOLDER, NODES, PEERS, POLICIES, SETS};
use crate::messages::decode;
use crate::messages::v1::firewall_entry::{Entry, Member, Pod, Policy};
use crate::messages::v1::{FirewallEntry, Protocol};
use crate::ports::Ports;

/// An explanation names this many allowed peers at most, and tries this many of each rule's peers to find them.
const EXAMPLES_SHOWN: usize = 3;
const EXAMPLES_TRIED: usize = 16;

/// A firewall holds one node's pods and their rules. `State::firewall` returns it.
///
/// A pod that is missing here is not known yet, and the agent must deny its traffic.
#[derive(Debug)]
pub struct Firewall {
    /// `prefix` is the prefix of all firewall keys, and `node_folder` is relative to it.
    prefix: String,
    node_folder: String,
    pods: BTreeMap<String, Pod>,
    /// The policies are indexed by their set, and then by their name.
    policies: HashMap<String, BTreeMap<String, PreparedPolicy>>,
    peers: HashMap<String, PeerSet>,
}

#[derive(Debug, Default)]
struct PeerSet {
    members: HashMap<String, Member>,
    /// This counts the members that have each address. Two members can briefly have the same address.
    addresses: BTreeMap<IpAddr, usize>,
}

/// This lists what a batch changed in a [`Firewall`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct FirewallChanges {
    /// These pods were added or removed, or their rules may have changed. Each is named as `namespace/name`.
    pub pods: BTreeSet<String>,
    /// The members of these sets have changed.
    pub sets: BTreeSet<String>,
}

impl Firewall {
    pub(crate) fn new(cluster_prefix: &ClusterPrefix, node: &str) -> Self {
        let (pods, policies, peers) = Default::default();
        Self { prefix: cluster_prefix.objects(FOLDER), node_folder: format!("{NODES}{node}/"), pods, policies, peers }
    }

    /// Returns a firewall with the pods of all nodes. The keys are relative to the prefix of all firewall keys.
    #[cfg(feature = "reflector")]
    pub(crate) fn of_cluster<'a>(keys: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let (prefix, node_folder, pods, policies, peers) = Default::default();
        let mut firewall = Self { prefix, node_folder, pods, policies, peers };
        for (key, value) in keys {
            let key = String::from_utf8_lossy(key);
            let entry = decode_entry(&key, value).ok();
            match key.splitn(4, '/').collect::<Vec<_>>()[..] {
                ["sets", "policies", set, name] => firewall.set_policy(set, name, entry),
                ["sets", "peers", set, name] => firewall.set_member(set, name, entry),
                [_, _, namespace, name] => firewall.set_pod(&format!("{namespace}/{name}"), entry),
                _ => continue,
            };
        }
        firewall
    }

    /// Returns every policy, whether or not it selects a pod.
    #[cfg(feature = "reflector")]
    pub(crate) fn all_policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.values().flat_map(BTreeMap::values).map(|policy| &policy.stored)
    }

    /// Returns each member of each set, after the set's name.
    #[cfg(feature = "reflector")]
    pub(crate) fn all_members(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.peers.iter().flat_map(|(name, set)| set.members.values().map(move |member| (name.as_str(), member)))
    }

    pub(super) fn scope(&self, cluster_prefix: &ClusterPrefix) -> Scope {
        let links = Links { prefix: format!("{}{SETS}", self.prefix), find: named_sets };
        Scope { links: Some(links), is_atomic: true, ..Scope::under(cluster_prefix, FOLDER, &self.node_folder) }
    }

    /// Returns the pods, sorted by name.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }

    /// Returns the pod `namespace/name`.
    pub fn pod(&self, name: &str) -> Option<&Pod> {
        self.pods.get(name)
    }

    /// Returns the pod that has this address. While an address moves from one pod to another, both pods can list it,
    /// and the result is then `None`.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        let mut claimants = self.pods().filter(|pod| pod.ip_addrs().any(|each| each == address.to_canonical()));
        claimants.next().filter(|_| claimants.next().is_none())
    }

    /// Returns the pod's rules in order, tier by tier. The first rule that matches decides, unless it
    /// [passes](Rule::passes), and the last rule matches everything.
    pub fn rules(&self, pod: &Pod, direction: Direction) -> Vec<Rule> {
        let members = |set: &str| self.peers.get(set).into_iter().flat_map(|set| set.members.values()).collect();
        rules::resolve(pod, self.prepared_policies_of(pod), direction, &members)
    }

    /// Returns the sorted addresses in a set that a [`Rule`] names.
    pub fn members(&self, set: &str) -> impl Iterator<Item = IpAddr> {
        self.peers.get(set).map(|set| set.addresses.keys()).unwrap_or_default().copied()
    }

    /// Returns whether the pod `namespace/name` may accept a connection from `peer`, or open a connection to `peer`.
    /// `port` is the destination port. A flow between two pods must pass both the sender's egress rules and the
    /// receiver's ingress rules.
    ///
    /// Each call resolves the pod's rules, so a data plane should program [`Self::rules`] instead.
    pub fn allows(&self, pod: &str, direction: Direction, peer: IpAddr, protocol: Protocol, port: u16) -> bool {
        let rules = self.pod(pod).map(|pod| self.rules(pod, direction)).unwrap_or_default();
        let matching = rules.iter().filter(|rule| rule.has_port(protocol, port) && self.has_peer(rule, peer));
        rules::decide(matching).0.is_some_and(|rule| rule.allows)
    }

    /// Gives the verdict of [`Self::allows`] with its reason. It is meant for logs and tools, and not for each packet.
    pub fn explain(&self, pod: &str, direction: Direction, peer: IpAddr, protocol: Protocol, port: u16) -> Explanation {
        let unknown = Pod::default();
        let rules = self.rules(self.pod(pod).unwrap_or(&unknown), direction);
        let ports_of =
            |peer| allowed_ports(&steps(rules.iter().filter(|rule| self.has_peer(rule, peer)), &Ports::all()));
        let (rule, passed_by) =
            rules::decide(rules.iter().filter(|rule| rule.has_port(protocol, port) && self.has_peer(rule, peer)));
        let allowed_ports = ports_of(peer).to_ranges();

        let mut allowed_peers = Vec::<(String, _)>::new();
        let may_have_others = |rule: &&Rule| rule.allows && (rule.policy.is_some() || rule.tier == Tier::Default);
        for rule in rules.iter().filter(|_| allowed_ports.is_empty()).filter(may_have_others) {
            let is_new = |(name, _): &Example| name != pod && allowed_peers.iter().all(|(shown, _)| shown != name);
            // An earlier rule may deny an example, so each is tried.
            let mut tried =
                self.examples(rule, peer).into_iter().filter(is_new).map(|(name, peer)| (name, ports_of(peer)));
            let found = tried.find(|(_, ports)| !ports.is_empty());
            allowed_peers.extend(found.map(|(name, ports)| (name, ports.to_ranges())));
            if allowed_peers.len() == EXAMPLES_SHOWN {
                break;
            }
        }
        let rule = rule.unwrap_or(&rules[rules.len() - 1]).clone();
        Explanation { rule, passed_by: passed_by.into_iter().cloned().collect(), allowed_ports, allowed_peers }
    }

    /// Returns the first few of a rule's peers. A range around the `denied` address is allowed only in part.
    fn examples(&self, rule: &Rule, denied: IpAddr) -> Vec<Example> {
        let describe =
            |range: &IpNet| format!("{}{range}", if range.contains(&denied.to_canonical()) { "some of " } else { "" });
        let members =
            rule.sets.iter().filter_map(|set| self.peers.get(set)).flat_map(|set| BTreeMap::from_iter(&set.members));
        let members = members.filter_map(|(name, member)| Some((name.clone(), addresses(&member.ips).next()?)));
        members.chain(rule.ranges.iter().map(|range| (describe(range), range.network()))).take(EXAMPLES_TRIED).collect()
    }

    pub(crate) fn has_peer(&self, rule: &Rule, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        rule.ranges.iter().any(|range| range.contains(&peer))
            || rule.sets.iter().filter_map(|set| self.peers.get(set)).any(|set| set.addresses.contains_key(&peer))
    }

    /// Returns the policies that select the pod.
    pub(crate) fn policies_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Policy> {
        self.prepared_policies_of(pod).map(|policy| &policy.stored)
    }

    fn prepared_policies_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a PreparedPolicy> {
        pod.policy_sets.iter().filter_map(|set| self.policies.get(set)).flat_map(BTreeMap::values)
    }

    /// Applies edits to the keys of this node and of any set, and ignores other nodes' keys. A value that cannot be
    /// decoded fails closed: a pod or a peer is dropped, and a policy denies everything.
    pub(crate) fn edit(
        &mut self,
        edits: impl Iterator<Item = Edit>,
        undecodable: &mut Vec<Undecodable>,
    ) -> FirewallChanges {
        let mut changes = FirewallChanges::default();
        let mut policy_sets = BTreeSet::new();
        for (key, value) in edits {
            let whole_key = String::from_utf8_lossy(&key).into_owned();
            let key = &whole_key[self.prefix.len()..];
            let entry = value.map(|value| decode_entry(key, &value)).transpose().unwrap_or_else(|reason| {
                undecodable.push(Undecodable { key: whole_key.clone(), reason });
                key.starts_with(POLICIES).then(|| Entry::Policy(rules::denying_all(&whole_key)))
            });
            let in_set = |folder| key.strip_prefix(folder).and_then(|rest: &str| rest.split_once('/'));
            if let Some(name) = key.strip_prefix(&self.node_folder) {
                changes.pods.extend(self.set_pod(name, entry).then(|| name.to_owned()));
            } else if let Some((set, name)) = in_set(POLICIES) {
                policy_sets.extend(self.set_policy(set, name, entry).then(|| set.to_owned()));
            } else if let Some((set, name)) = in_set(PEERS) {
                changes.sets.extend(self.set_member(set, name, entry).then(|| set.to_owned()));
            }
        }
        if !changes.sets.is_empty() {
            let resolves = |policy: &PreparedPolicy| policy.resolves_members(&changes.sets);
            let sets = self.policies.iter().filter(|(_, policies)| policies.values().any(resolves));
            policy_sets.extend(sets.map(|(set, _)| set.clone()));
        }
        let affected = self.pods.values().filter(|pod| pod.policy_sets.iter().any(|set| policy_sets.contains(set)));
        changes.pods.extend(affected.map(|pod| pod.name.clone()));
        changes
    }

    /// Returns whether anything changed, as `set_policy` and `set_member` do.
    fn set_pod(&mut self, name: &str, entry: Option<Entry>) -> bool {
        match entry {
            Some(Entry::Pod(pod)) => self.pods.insert(name.to_owned(), pod).as_ref() != self.pods.get(name),
            _ => self.pods.remove(name).is_some(),
        }
    }

    fn set_policy(&mut self, set: &str, name: &str, entry: Option<Entry>) -> bool {
        let policies = self.policies.entry(set.to_owned()).or_default();
        let has_changed = match entry {
            Some(Entry::Policy(policy)) if policies.get(name).is_some_and(|old| old.stored == policy) => false,
            Some(Entry::Policy(policy)) => {
                policies.insert(name.to_owned(), PreparedPolicy::new(policy));
                true
            }
            _ => policies.remove(name).is_some(),
        };
        if policies.is_empty() {
            self.policies.remove(set);
        }
        has_changed
    }

    fn set_member(&mut self, set: &str, name: &str, entry: Option<Entry>) -> bool {
        let PeerSet { members, addresses: counts } = self.peers.entry(set.to_owned()).or_default();
        let old = members.remove(name);
        for address in old.iter().flat_map(|member| addresses(&member.ips)) {
            if let Some(count) = counts.remove(&address).filter(|count| *count > 1) {
                counts.insert(address, count - 1);
            }
        }
        if let Some(Entry::Member(member)) = entry {
            addresses(&member.ips).for_each(|address| *counts.entry(address).or_default() += 1);
            members.insert(name.to_owned(), member);
        }
        let has_changed = old.as_ref() != members.get(name);
        if members.is_empty() {
            self.peers.remove(set);
        }
        has_changed
    }
}

impl Batch {
    /// Returns what changed in the view's firewall, or `None` if nothing did.
    pub fn firewall_changes(&self) -> Option<&FirewallChanges> {
        self.changes.iter().find_map(|changes| changes.downcast_ref())
    }
}

impl AnyTable for Firewall {
    fn apply(&mut self, edits: &mut Vec<Edit>, batch: &mut Batch) {
        let prefix = self.prefix.clone();
        let changes =
            self.edit(edits.extract_if(.., |(key, _)| key.starts_with(prefix.as_bytes())), &mut batch.undecodable);
        if !changes.pods.is_empty() || !changes.sets.is_empty() {
            batch.changes.push(Box::new(changes));
        }
    }
}

/// Decodes an entry and checks that it fits its key. `key` is relative to the prefix of all firewall keys.
fn decode_entry(key: &str, value: &[u8]) -> Result<Entry, String> {
    let entry = decode::<FirewallEntry>(value)?.entry.filter(|entry| match entry {
        Entry::Pod(pod) => key.starts_with(NODES) && key.splitn(3, '/').nth(2) == Some(&pod.name),
        Entry::Policy(_) => key.starts_with(POLICIES),
        Entry::Member(_) => key.starts_with(PEERS),
    });
    entry.ok_or_else(|| "it is not the entry that its key names".to_owned())
}

/// Returns the key ranges of the sets that a value names. A pod names sets of policies, and a policy names sets of
/// peers.
fn named_sets(sets_prefix: &str, key: &[u8], value: &[u8]) -> Vec<KeyRange> {
    let prefix = sets_prefix.strip_suffix(SETS).unwrap_or(sets_prefix);
    let key = String::from_utf8_lossy(&key[prefix.len()..]);
    let (folder, mut sets) = match (!key.starts_with(PEERS)).then(|| decode_entry(&key, value)) {
        Some(Ok(Entry::Pod(pod))) => (POLICIES, pod.policy_sets),
        Some(Ok(Entry::Policy(Policy { ingress, egress, .. }))) => {
            (PEERS, ingress.into_iter().chain(egress).flat_map(|rule| rule.peers).map(|peer| peer.set).collect())
        }
        _ => return Vec::new(),
    };
    sets.retain(|set| !set.is_empty() && !set.contains('/'));
    sets.iter().map(|set| KeyRange::Prefix(format!("{prefix}{folder}{set}/"))).collect()
}
