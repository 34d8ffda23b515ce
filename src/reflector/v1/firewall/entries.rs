//! Builds the firewall's keys and values. `docs/firewall.md` describes them.

use super::pods::{Pod, Pods};
use super::selector::{PodSelector, Purpose, SetId};
use super::sets::{Set, Sets};
use crate::config::Encoding;
use crate::keyspace::firewall::{NODES, PEERS, POLICIES};
use crate::keyspace::{Key, Value, split_id};
use crate::messages::v1::FirewallEntry;
use crate::messages::v1::firewall_entry::{self as message, Action, Entry};

/// Each key is paired with its new value. `None` deletes the key.
pub type Values = Vec<(Key, Option<Value>)>;

pub fn encode(encoding: Encoding, entry: Entry) -> Value {
    // Encoding fails only for an enum number that has no name. Readers take an empty value as closed.
    encoding.encode(&FirewallEntry { entry: Some(entry) }).unwrap_or_default().into()
}

/// Returns `None` for a pod that is on no node.
pub fn pod_key(pod: &Pod) -> Option<Key> {
    (!pod.node.is_empty()).then(|| key(&[NODES, &pod.node, "/", &pod.id]))
}

/// `id` is that of a pod or a node.
pub fn member_key(set: &PodSelector, id: &str) -> Key {
    key(&[PEERS, &set.set_name(), "/", id])
}

pub fn policy_key(subject: &PodSelector, id: &str) -> Key {
    key(&[POLICIES, &subject.set_name(), "/", split_id(id).1])
}

/// Returns whether the key is a cluster-wide policy, or a member of a set that only a `Deny` or a `Pass` names.
pub fn may_deny(key: &[u8]) -> bool {
    let key = String::from_utf8_lossy(key);
    key.strip_prefix(PEERS).or(key.strip_prefix(POLICIES)).is_some_and(|set| Purpose::of_set(set).may_deny())
}

fn key(parts: &[&str]) -> Key {
    parts.concat().into_bytes().into()
}

/// Returns the ids of the set and of the pod, if this is the key of a member.
pub fn parse_member_key(key: &[u8]) -> Option<(SetId, &str)> {
    let (set, pod) = str::from_utf8(key).ok()?.strip_prefix(PEERS)?.split_once('/')?;
    Some((SetId::parse(&set[Purpose::of_set(set).prefix().len()..])?, pod))
}

/// A pod that `is_closed` gets no policies, and its defaults deny.
pub fn pod_value(encoding: Encoding, pods: &Pods, sets: &Sets, pod: &Pod, is_closed: bool) -> Value {
    let subjects = || pod.sets.iter().map(|number| &sets[*number]).filter(|set| set.uses.subject > 0 && !is_closed);
    let isolates_ingress = is_closed || subjects().any(|set| set.uses.ingress > 0);
    let isolates_egress = is_closed || subjects().any(|set| set.uses.egress > 0);
    // Readers apply the pod's default last, so a Baseline rule would otherwise open a pod that is isolated.
    let applies = |set: &&Set| match set.selector.purpose {
        Purpose::BaselineIngress => !isolates_ingress,
        Purpose::BaselineEgress => !isolates_egress,
        _ => true,
    };
    let mut policy_sets: Vec<_> = subjects().filter(applies).map(|set| set.selector.set_name()).collect();
    policy_sets.sort();
    let default = |is_isolated| if is_isolated { Action::Deny } else { Action::Allow }.into();
    let (mut ips, mut unconfirmed_ips) = (Vec::new(), Vec::new());
    for address in &pod.addresses {
        let list = if pods.owns(pod, *address) { &mut ips } else { &mut unconfirmed_ips };
        list.push(address.to_string());
    }
    let entry = message::Pod {
        name: pod.id.to_string(),
        uid: pod.uid.to_string(),
        node: pod.node.to_string(),
        ips,
        unconfirmed_ips,
        ports: pod.ports.to_vec(),
        policy_sets,
        ingress_default: default(isolates_ingress),
        egress_default: default(isolates_egress),
    };
    encode(encoding, Entry::Pod(entry))
}

/// Returns `None` if the pod has no address, or if no policy uses the set for peers.
///
/// A rule that names ports has sets of its own, whose selectors list those names. So a member needs no other ports.
pub fn member_value(encoding: Encoding, pods: &Pods, set: &Set, pod: &Pod) -> Option<Value> {
    let value = || {
        let ips = Some(owned_addresses(pods, pod)).filter(|ips| !ips.is_empty())?;
        let ports = set.selector.named_ports(&pod.ports).cloned().collect();
        Some(encode(encoding, Entry::Member(message::Member { ips, ports })))
    };
    if set.uses.peers == 0 {
        None
    } else if set.selector.port_names.is_empty() {
        pod.member.get_or_init(value).clone()
    } else {
        value()
    }
}

fn owned_addresses(pods: &Pods, pod: &Pod) -> Vec<String> {
    pod.addresses.iter().filter(|address| pods.owns(pod, **address)).map(ToString::to_string).collect()
}
