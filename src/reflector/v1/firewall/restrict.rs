//! Works out the part of a change that only takes access away. Nothing else may be written while an input is broken.

use foldhash::{HashMap, HashSet};
use prost::Message;

use super::selector::Purpose;
use crate::messages::v1::firewall_entry::{Action, Entry, Member, Pod, Policy, Rule};

/// Returns an entry that allows only what both allow, or `None` if they are different kinds of entry.
pub fn restrict(stored: Entry, wanted: Entry) -> Option<Entry> {
    Some(match (stored, wanted) {
        (Entry::Pod(stored), Entry::Pod(wanted)) => Entry::Pod(pod(&stored, wanted)),
        (Entry::Member(stored), Entry::Member(wanted)) => {
            Entry::Member(Member { ips: common(&stored.ips, wanted.ips), ports: common(&stored.ports, wanted.ports) })
        }
        (Entry::Policy(stored), Entry::Policy(wanted)) => Entry::Policy(Policy {
            ingress: rules(stored.ingress, wanted.ingress),
            egress: rules(stored.egress, wanted.egress),
            ..wanted
        }),
        _ => return None,
    })
}

fn pod(stored: &Pod, wanted: Pod) -> Pod {
    const ALLOW: i32 = Action::Allow as i32;
    // An open pod already allows everything, so no new policy can make it allow more.
    let has_baseline =
        |set: &String| matches!(Purpose::of_set(set), Purpose::BaselineIngress | Purpose::BaselineEgress);
    let was_open = stored.ingress_default == ALLOW
        && stored.egress_default == ALLOW
        && !stored.policy_sets.iter().any(has_baseline);
    let is_cluster_wide = |set: &String| Purpose::of_set(set).is_cluster_subject();
    let mut policy_sets = if was_open { wanted.policy_sets } else { common(&stored.policy_sets, wanted.policy_sets) };
    // To gain or to lose a cluster-wide policy may each allow more.
    policy_sets.retain(|set| !is_cluster_wide(set));
    policy_sets.extend(stored.policy_sets.iter().filter(|set| is_cluster_wide(set)).cloned());
    policy_sets.sort();
    // A denial by a port's name would no longer match the port that had the name.
    let must_close = stored.ports != wanted.ports && policy_sets.iter().any(is_cluster_wide);
    let stricter = |stored, wanted| if stored == ALLOW && !must_close { wanted } else { Action::Deny as i32 };
    let (ips, new_ips): (Vec<_>, Vec<_>) = wanted.ips.into_iter().partition(|address| stored.ips.contains(address));
    Pod {
        ips,
        unconfirmed_ips: [wanted.unconfirmed_ips, new_ips].concat(),
        ports: common(&stored.ports, wanted.ports),
        policy_sets: if must_close { Vec::new() } else { policy_sets },
        ingress_default: stricter(stored.ingress_default, wanted.ingress_default),
        egress_default: stricter(stored.egress_default, wanted.egress_default),
        ..wanted
    }
}

/// Keeps a peer where a stored rule has it with the same ports. That is enough, because a NetworkPolicy only allows.
fn rules(stored: Vec<Rule>, mut wanted: Vec<Rule>) -> Vec<Rule> {
    let mut peers_by_ports = HashMap::<Vec<u8>, HashSet<Vec<u8>>>::default();
    for mut rule in stored {
        let peers = std::mem::take(&mut rule.peers);
        rule.index = None;
        peers_by_ports.entry(rule.encode_to_vec()).or_default().extend(peers.iter().map(Message::encode_to_vec));
    }
    for rule in &mut wanted {
        let mut peers = std::mem::take(&mut rule.peers);
        let stored_peers = peers_by_ports.get(&Rule { index: None, ..rule.clone() }.encode_to_vec());
        peers.retain(|peer| stored_peers.is_some_and(|stored| stored.contains(&peer.encode_to_vec())));
        rule.peers = peers;
    }
    wanted.retain(|rule| !rule.peers.is_empty());
    wanted
}

fn common<T: std::hash::Hash + Eq>(stored: &[T], mut wanted: Vec<T>) -> Vec<T> {
    let stored: HashSet<_> = stored.iter().collect();
    wanted.retain(|item| stored.contains(item));
    wanted
}
