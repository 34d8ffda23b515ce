//! Takes the firewall's keys apart, and decodes their values.

use crate::etcd::KeyRange;
use crate::keyspace::firewall::{NODES, PEERS, POLICIES, SETS};
use crate::messages::decode;
use crate::messages::v1::FirewallEntry;
use crate::messages::v1::firewall_entry::{Entry, Policy};

/// Splits a key in `folder` into its set or node, and the name of its entry.
pub fn split_key<'a>(key: &'a str, folder: &str) -> Option<(&'a str, &'a str)> {
    key.strip_prefix(folder)?.split_once('/')
}

/// Decodes an entry and checks that it fits its key. `key` is relative to the prefix of all firewall keys.
pub fn decode_entry(key: &str, value: &[u8]) -> Result<Entry, String> {
    let entry = decode::<FirewallEntry>(value)?.entry.filter(|entry| match entry {
        Entry::Pod(pod) => key.starts_with(NODES) && key.splitn(3, '/').nth(2) == Some(&pod.name),
        Entry::Policy(_) => key.starts_with(POLICIES),
        Entry::Member(_) => key.starts_with(PEERS),
    });
    entry.ok_or_else(|| "it is not the entry that its key names".to_owned())
}

/// Returns the key ranges of the sets that a value names. A pod names sets of policies, and a policy names sets of
/// peers.
pub fn named_sets(sets_prefix: &str, key: &[u8], value: &[u8]) -> Vec<KeyRange> {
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
