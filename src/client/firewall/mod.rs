//! Holds one node's pods, with the policies that select them and the peers that those policies name.

mod explanation;
mod keys;
mod packets;
mod prepared;
mod rules;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock, OnceLock};

use explanation::Example;
pub use explanation::{Explanation, allowed_ports, steps};
use imbl::OrdMap;
use ipnet::IpNet;
use keys::{decode_entry, named_sets, split_key};
use packets::PacketIndex;
use prepared::PreparedPolicy;
pub use rules::{Direction, Rule, Tier};

use super::accessors::addresses;
use super::batch::{Batch, Undecodable};
use super::follower::Edit;
use super::scope::{Links, Scope};
use super::table::{AnyTable, TableSnapshot};
use crate::keyspace::ClusterPrefix;
use crate::keyspace::firewall::{FOLDER, NODES, PEERS, POLICIES, SETS};
use crate::messages::v1::Protocol;
use crate::messages::v1::firewall_entry::{Entry, Member, Pod, Policy};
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
    prefix: Arc<str>,
    node_folder: Arc<str>,
    pods: ByName<Arc<Pod>>,
    /// The policies are indexed by their set, and then by their name.
    policies: ByName<ByName<Arc<PreparedPolicy>>>,
    peers: ByName<PeerSet>,
    /// An agent that only programs rules never needs this index.
    packets: OnceLock<PacketIndex>,
}

/// A clone of this map shares all its entries, which makes a snapshot cheap.
type ByName<T> = OrdMap<Arc<str>, T>;

#[derive(Clone, Debug, Default)]
struct PeerSet {
    members: ByName<Arc<Member>>,
    /// This counts the members that have each address. Two members can briefly have the same address.
    addresses: OrdMap<IpAddr, usize>,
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
        Self::under(&cluster_prefix.objects(FOLDER), &format!("{NODES}{node}/"))
    }

    fn under(prefix: &str, node_folder: &str) -> Self {
        let (pods, policies, peers, packets) = Default::default();
        Self { prefix: prefix.into(), node_folder: node_folder.into(), pods, policies, peers, packets }
    }

    /// Returns a firewall with the pods of all nodes. The keys are relative to the prefix of all firewall keys.
    #[cfg(feature = "reflector")]
    pub(crate) fn of_cluster<'a>(keys: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let mut firewall = Self::under("", NODES);
        for (key, value) in keys {
            let key = String::from_utf8_lossy(key);
            let entry = decode_entry(&key, value).ok();
            if let Some((_, name)) = split_key(&key, NODES) {
                firewall.set_pod(name, entry);
            } else if let Some((set, name)) = split_key(&key, POLICIES) {
                firewall.set_policy(set, name, entry);
            } else if let Some((set, name)) = split_key(&key, PEERS) {
                firewall.set_member(set, name, entry);
            }
        }
        firewall
    }

    /// Returns every policy, whether or not it selects a pod.
    #[cfg(feature = "reflector")]
    pub(crate) fn all_policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.values().flat_map(OrdMap::values).map(|policy| &policy.stored)
    }

    /// Returns each member of each set, after the set's name.
    #[cfg(feature = "reflector")]
    pub(crate) fn all_members(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.peers.iter().flat_map(|(name, set)| set.members.values().map(move |member| (&**name, &**member)))
    }

    pub(super) fn scope(&self, cluster_prefix: &ClusterPrefix) -> Scope {
        let links = Links { prefix: format!("{}{SETS}", self.prefix), find: named_sets };
        Scope { links: Some(links), is_atomic: true, ..Scope::under(cluster_prefix, FOLDER, &self.node_folder) }
    }

    /// Returns the pods, sorted by name.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Arc::as_ref)
    }

    /// Returns the pod `namespace/name`.
    pub fn pod(&self, name: &str) -> Option<&Pod> {
        self.pods.get(name).map(Arc::as_ref)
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
        let members =
            |set: &str| self.peers.get(set).into_iter().flat_map(|set| set.members.values()).map(Arc::as_ref).collect();
        rules::resolve(pod, self.prepared_policies_of(pod), direction, &members)
    }

    /// Returns the sorted addresses in a set that a [`Rule`] names.
    pub fn members(&self, set: &str) -> impl Iterator<Item = IpAddr> {
        // With an empty set in place of a missing one, the iterator's size hint is exact.
        static EMPTY: LazyLock<PeerSet> = LazyLock::new(PeerSet::default);
        self.peers.get(set).unwrap_or(&EMPTY).addresses.keys().copied()
    }

    /// Returns whether the pod `namespace/name` may accept a connection from `peer`, or open a connection to `peer`.
    /// `port` is the destination port. A flow between two pods must pass both the sender's egress rules and the
    /// receiver's ingress rules.
    ///
    /// Each call resolves the pod's rules, so a data plane should program [`Self::rules`], or call
    /// [`Self::allows_packet`].
    pub fn allows(&self, pod: &str, direction: Direction, peer: IpAddr, protocol: Protocol, port: u16) -> bool {
        let rules = self.pod(pod).map(|pod| self.rules(pod, direction)).unwrap_or_default();
        let matching = rules.iter().filter(|rule| rule.has_port(protocol, port) && self.has_peer(rule, peer));
        rules::decide(matching).0.is_some_and(|rule| rule.allows)
    }

    /// Gives the verdict of [`Self::allows`] for the pod at the address `local`, fast enough for each packet. If no pod has
    /// that address, or two report it, the verdict is a denial. For ICMP and other protocols without ports, pass
    /// `Protocol::Unrecognized`.
    ///
    /// The first call builds an index, unless a snapshot has done so. After that, no call allocates.
    pub fn allows_packet(
        &self,
        local: IpAddr,
        direction: Direction,
        peer: IpAddr,
        protocol: Protocol,
        port: u16,
    ) -> bool {
        self.packet_index().allows(local.to_canonical(), direction, peer.to_canonical(), protocol, port)
    }

    fn packet_index(&self) -> &PacketIndex {
        self.packets.get_or_init(|| {
            let mut index = PacketIndex::default();
            self.pods.values().for_each(|pod| index.replace_pod(None, Some(pod)));
            for (set, policies) in &self.policies {
                index.set_policies(set, policies.values());
            }
            for (set, peers) in &self.peers {
                peers.members.values().for_each(|member| index.replace_member(set, None, Some(member)));
            }
            index
        })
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
        let members = rule.sets.iter().filter_map(|set| self.peers.get(set.as_str())).flat_map(|set| &set.members);
        let members = members.filter_map(|(name, member)| Some((name.to_string(), addresses(&member.ips).next()?)));
        members.chain(rule.ranges.iter().map(|range| (describe(range), range.network()))).take(EXAMPLES_TRIED).collect()
    }

    pub(crate) fn has_peer(&self, rule: &Rule, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        rule.ranges.iter().any(|range| range.contains(&peer))
            || rule
                .sets
                .iter()
                .filter_map(|set| self.peers.get(set.as_str()))
                .any(|set| set.addresses.contains_key(&peer))
    }

    /// Returns the policies that select the pod.
    pub(crate) fn policies_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Policy> {
        self.prepared_policies_of(pod).map(|policy| &policy.stored)
    }

    fn prepared_policies_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a PreparedPolicy> {
        pod.policy_sets
            .iter()
            .filter_map(|set| self.policies.get(set.as_str()))
            .flat_map(OrdMap::values)
            .map(Arc::as_ref)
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
            let whole_key = String::from_utf8_lossy(&key);
            let key = &whole_key[self.prefix.len()..];
            let entry = value.map(|value| decode_entry(key, &value)).transpose().unwrap_or_else(|reason| {
                undecodable.push(Undecodable { key: whole_key.to_string(), reason });
                key.starts_with(POLICIES).then(|| Entry::Policy(rules::denying_all(&whole_key)))
            });
            if let Some(name) = key.strip_prefix(&*self.node_folder) {
                changes.pods.extend(self.set_pod(name, entry).then(|| name.to_owned()));
            } else if let Some((set, name)) = split_key(key, POLICIES) {
                policy_sets.extend(self.set_policy(set, name, entry).then(|| set.to_owned()));
            } else if let Some((set, name)) = split_key(key, PEERS) {
                let has_changed = self.set_member(set, name, entry);
                // A large set's name is copied once, and not for each member.
                if has_changed && !changes.sets.contains(set) {
                    changes.sets.insert(set.to_owned());
                }
            }
        }
        if let Some(index) = self.packets.get_mut() {
            for set in &policy_sets {
                index.set_policies(set, self.policies.get(set.as_str()).into_iter().flat_map(OrdMap::values));
            }
        }
        if !changes.sets.is_empty() {
            let resolves = |policy: &Arc<PreparedPolicy>| policy.resolves_members(&changes.sets);
            let sets = self.policies.iter().filter(|(_, policies)| policies.values().any(resolves));
            policy_sets.extend(sets.map(|(set, _)| set.to_string()));
        }
        let affected = self.pods.values().filter(|pod| pod.policy_sets.iter().any(|set| policy_sets.contains(set)));
        changes.pods.extend(affected.map(|pod| pod.name.clone()));
        changes
    }

    /// Returns whether anything changed, as `set_policy` and `set_member` do.
    fn set_pod(&mut self, name: &str, entry: Option<Entry>) -> bool {
        let new = if let Some(Entry::Pod(pod)) = entry { Some(Arc::new(pod)) } else { None };
        let old = replace(&mut self.pods, name, new.clone());
        if let Some(index) = self.packets.get_mut() {
            index.replace_pod(old.as_ref(), new.as_ref());
        }
        old != new
    }

    fn set_policy(&mut self, set: &str, name: &str, entry: Option<Entry>) -> bool {
        let new = if let Some(Entry::Policy(policy)) = entry { Some(policy) } else { None };
        if self.policies.get(set).and_then(|policies| policies.get(name)).map(|old| &old.stored) == new.as_ref() {
            return false;
        }
        let policies = self.policies.entry(set.into()).or_default();
        replace(policies, name, new.map(|policy| Arc::new(PreparedPolicy::new(policy))));
        if policies.is_empty() {
            self.policies.remove(set);
        }
        true
    }

    fn set_member(&mut self, set: &str, name: &str, entry: Option<Entry>) -> bool {
        let new = if let Some(Entry::Member(member)) = entry { Some(member) } else { None };
        // After a wipe, every member comes again unchanged.
        if self.peers.get(set).and_then(|peers| peers.members.get(name)).map(Arc::as_ref) == new.as_ref() {
            return false;
        }
        // A decoded list has room to spare, and a copy has none.
        let new = new.as_ref().map(|member| Arc::new(member.clone()));
        let set = self.peers.get_key_value(set).map_or_else(|| set.into(), |(known, _)| known.clone());
        let PeerSet { members, addresses: counts } = self.peers.entry(set.clone()).or_default();
        let old = replace(members, name, new.clone());
        for address in old.iter().flat_map(|member| addresses(&member.ips)) {
            if let Some(count) = counts.remove(&address).filter(|count| *count > 1) {
                counts.insert(address, count - 1);
            }
        }
        for address in new.iter().flat_map(|member| addresses(&member.ips)) {
            if let Some(count) = counts.insert(address, 1) {
                counts.insert(address, count + 1);
            }
        }
        if members.is_empty() {
            self.peers.remove(&set);
        }
        if let Some(index) = self.packets.get_mut() {
            index.replace_member(&set, old.as_ref(), new.as_ref());
        }
        true
    }
}

/// Puts or removes an entry, and returns the old one.
fn replace<T: Clone>(map: &mut ByName<T>, name: &str, new: Option<T>) -> Option<T> {
    match new {
        Some(new) => map.insert(name.into(), new),
        None => map.remove(name),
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

    fn snapshot(&self) -> TableSnapshot {
        Box::new(Self {
            prefix: self.prefix.clone(),
            node_folder: self.node_folder.clone(),
            pods: self.pods.clone(),
            policies: self.policies.clone(),
            peers: self.peers.clone(),
            packets: self.packet_index().clone().into(),
        })
    }
}
