//! Finds the pods that a selector may match, and the selectors that a pod may match, without trying all of them.
//!
//! This is an inverted index. A pod is indexed by the hash of each of its labels, and a selector by the hashes of one of
//! its positive requirements. A selector that is confined to one namespace uses hashes that include that namespace, so
//! the pods of other namespaces add nothing to its cost. A pod without an address has only such hashes, so a tenant
//! cannot raise the cost of the other selectors with pods that never run.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use smallvec::{SmallVec, smallvec};

use super::labels::NAME_LABEL;
use super::selector::{LabelOwner, PodFacts, PodSelector};
use crate::messages::v1::selector::Operator;

const USUAL_HASHES_PER_POD: usize = 64;

pub type LabelHash = u64;
pub type LabelHashes = SmallVec<[LabelHash; 2]>;

#[derive(Hash)]
enum Fact<'a> {
    /// Every pod has this. It indexes the selectors that have no positive requirement.
    IsPod,
    HasLabel(LabelOwner, &'a str, &'a str),
    HasKey(LabelOwner, &'a str),
    HasPortName(&'a str),
    /// The subject of a cluster-wide policy is tried on every such pod, since those lack the usual hashes.
    HasNoAddress,
    /// No pod is indexed by this. It finds the selectors under `IsPod` that a change to this label can concern.
    ChangedKey(&'a str),
}

/// The hash has a random key, so a tenant cannot make up a label that counts toward another namespace's limits.
fn hash(namespace: Option<&str>, fact: Fact) -> LabelHash {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    KEY.hash_one((namespace, fact))
}

/// Returns the hash that every pod of the namespace has.
pub fn of_namespace(name: &str) -> LabelHash {
    hash(Some(name), Fact::IsPod)
}

/// Returns all the hashes that a pod is indexed by.
pub fn of_pod(pod: &PodFacts) -> Vec<LabelHash> {
    let mut hashes = of_labels_and_ports(pod);
    hashes.push(of_namespace(pod.namespace));
    hashes.extend(pod.has_address.then(|| hash(None, Fact::IsPod)));
    hashes
}

/// Returns the hashes of the selectors that may have begun to match a pod, now that these keys of its labels have changed.
pub fn of_relabelled_pod<'a>(pod: &PodFacts, changed_keys: impl Iterator<Item = &'a str>) -> Vec<LabelHash> {
    let mut hashes = of_labels_and_ports(pod);
    for key in changed_keys {
        hashes.extend([None, Some(pod.namespace)].map(|namespace| hash(namespace, Fact::ChangedKey(key))));
    }
    hashes
}

fn of_labels_and_ports(pod: &PodFacts) -> Vec<LabelHash> {
    let in_namespace = |(key, value)| hash(Some(pod.namespace), Fact::HasLabel(LabelOwner::Pod, key, value));
    let mut hashes = Vec::with_capacity(USUAL_HASHES_PER_POD);
    hashes.extend(pod.labels.iter().map(in_namespace));
    if !pod.has_address {
        hashes.push(hash(None, Fact::HasNoAddress));
        return hashes;
    }
    hashes.push(hash(None, Fact::HasLabel(LabelOwner::Namespace, NAME_LABEL, pod.namespace)));
    hashes.extend(pod.ports.iter().map(|port| hash(None, Fact::HasPortName(&port.name))));
    for (key, value) in pod.labels.iter() {
        hashes.push(hash(None, Fact::HasKey(LabelOwner::Pod, key)));
        hashes.push(hash(None, Fact::HasLabel(LabelOwner::Pod, key, value)));
    }
    for (key, value) in pod.namespace_labels.iter().flat_map(|labels| labels.iter()) {
        hashes.push(hash(None, Fact::HasKey(LabelOwner::Namespace, key)));
        hashes.push(hash(None, Fact::HasLabel(LabelOwner::Namespace, key, value)));
    }
    hashes
}

/// Returns a list of hashes for each positive requirement. A pod that matches has one hash from each list.
/// If a namespace is given, that is true only of the pods in it.
fn positive_requirements(selector: &PodSelector, namespace: Option<&str>) -> impl Iterator<Item = LabelHashes> {
    let port_names = selector.port_names.iter().map(|name| hash(None, Fact::HasPortName(name)));
    let by_port = (namespace.is_none() && port_names.len() > 0).then(|| port_names.collect());
    let by_label = selector.requirements.iter().filter_map(move |each| match each.operator {
        _ if namespace.is_some() && each.owner == LabelOwner::Namespace => None,
        Operator::In => {
            let label = |value| hash(namespace, Fact::HasLabel(each.owner, &each.key, value));
            Some(each.values.iter().map(|value| label(value)).collect())
        }
        Operator::Exists if namespace.is_none() && (each.owner, &*each.key) != (LabelOwner::Namespace, NAME_LABEL) => {
            Some(smallvec![hash(None, Fact::HasKey(each.owner, &each.key))])
        }
        _ => None,
    });
    by_label.chain(by_port)
}

/// Returns hashes of which every matching pod has one. Of the possible lists, it is the first with the lowest `cost`.
pub fn cheapest(selector: &PodSelector, cost: impl Fn(&[LabelHash]) -> usize) -> LabelHashes {
    let mut hashes = cheapest_in(selector.only_namespace(), selector, cost);
    if selector.purpose.is_cluster_subject() && selector.only_namespace().is_none() {
        hashes.push(hash(None, Fact::HasNoAddress));
    }
    hashes
}

/// Does the same as [`cheapest`] for the pods of one namespace, or for all pods.
pub fn cheapest_in(
    namespace: Option<&str>,
    selector: &PodSelector,
    cost: impl Fn(&[LabelHash]) -> usize,
) -> LabelHashes {
    let any_pod = || smallvec![hash(namespace, Fact::IsPod)];
    positive_requirements(selector, namespace).min_by_key(|hashes| cost(hashes)).unwrap_or_else(any_pod)
}

/// Maps hashes to the sorted numbers of pods, or of selectors.
#[derive(Default)]
pub struct LabelIndex(HashMap<LabelHash, SmallVec<[u32; 4]>>);

impl LabelIndex {
    pub fn insert(&mut self, hashes: &[LabelHash], number: u32) {
        for hash in hashes {
            let numbers = self.0.entry(*hash).or_default();
            if let Err(position) = numbers.binary_search(&number) {
                numbers.insert(position, number);
            }
        }
    }

    /// Adds a selector under its rarest requirement. Returns the hashes that [`Self::remove`] needs.
    pub fn insert_selector(&mut self, selector: &PodSelector, number: u32) -> LabelHashes {
        let mut hashes = self.rarest(selector);
        if positive_requirements(selector, selector.only_namespace()).next().is_none() {
            let on_pods = selector.requirements.iter().filter(|each| each.owner == LabelOwner::Pod);
            hashes.extend(on_pods.map(|each| hash(selector.only_namespace(), Fact::ChangedKey(&each.key))));
        }
        self.insert(&hashes, number);
        hashes
    }

    pub fn remove(&mut self, hashes: &[LabelHash], number: u32) {
        for hash in hashes {
            let Some(numbers) = self.0.get_mut(hash) else { continue };
            if let Ok(position) = numbers.binary_search(&number) {
                numbers.remove(position);
            }
            if numbers.is_empty() {
                self.0.remove(hash);
            }
        }
    }

    /// Moves a number from the `old` hashes to the `new` ones, and leaves alone those that are in both.
    pub fn replace(&mut self, mut old: Vec<LabelHash>, mut new: Vec<LabelHash>, number: u32) {
        new.sort_unstable();
        old.retain(|hash| new.binary_search(hash).is_err());
        self.remove(&old, number);
        self.insert(&new, number);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns each number that is indexed by any of the hashes, once and in order.
    pub fn find(&self, hashes: &[LabelHash]) -> Vec<u32> {
        let mut numbers: Vec<_> = hashes.iter().filter_map(|hash| self.0.get(hash)).flatten().copied().collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    pub fn count(&self, hashes: &[LabelHash]) -> usize {
        hashes.iter().filter_map(|hash| self.0.get(hash)).map(SmallVec::len).sum()
    }

    /// Returns the hashes of the selector's requirement that has the fewest entries in the index.
    pub fn rarest(&self, selector: &PodSelector) -> LabelHashes {
        cheapest(selector, |hashes| self.count(hashes))
    }
}
