//! Keeps the cluster's pods, with what decides their keys: their labels, their namespaces' labels and their addresses.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use slab::Slab;
use smallvec::SmallVec;

use super::label_index::{self, LabelIndex};
use super::labels::Labels;
use super::selector::{PodFacts, PodSelector};
use crate::keyspace::{Value, split_id};
use crate::messages::v1::Metadata;
use crate::messages::v1::firewall_entry::NamedPort;
use crate::reflector::fields::part;
use crate::reflector::v1::address_owners::{AddressOwners, Evidence};
use crate::reflector::v1::kinds::convert_pod;
use crate::source::slim;

/// Containers may use the same name for different ports. Each of those ports goes into every set that uses the name, so
/// only this many of a pod's ports may repeat a name.
const MAX_REPEATED_NAMES: usize = 16;

pub struct Pod {
    pub id: Rc<str>,
    pub uid: Box<str>,
    pub node: CompactString,
    pub labels: Labels,
    /// The pod's status reports these addresses, but another pod may have them.
    pub addresses: SmallVec<[IpAddr; 1]>,
    pub ports: Box<[NamedPort]>,
    evidence: Evidence,
    pub is_refused: bool,
    /// These are the sorted numbers of the sets that the pod is known to be in.
    pub sets: SmallVec<[u32; 4]>,
    /// All sets of peers that use no port names share this one value for the pod.
    pub member: OnceCell<Option<Value>>,
}

impl Pod {
    /// Returns `None` for a pod on the host network, which policies neither protect nor select.
    pub fn new(id: &Rc<str>, source: &slim::Pod, lost: &mut Vec<Cow<'static, str>>) -> Option<Self> {
        let metadata = part(&source.metadata);
        let pod = convert_pod(source, Metadata::default());
        let mut ports = Vec::new();
        let mut names = HashSet::default();
        let mut repeats = 0;
        for port in pod.ports.iter().filter(|port| !port.name.is_empty()) {
            let is_new = names.insert(&port.name);
            repeats += usize::from(!is_new);
            if is_new || repeats <= MAX_REPEATED_NAMES {
                ports.push(NamedPort { name: port.name.clone(), protocol: port.protocol, number: port.port });
            }
        }
        if repeats > MAX_REPEATED_NAMES {
            lost.push(
                "more than 16 of its ports repeat another's name, and the later ones count as having no name".into(),
            );
        }
        (!pod.host_network).then(|| Self {
            id: id.clone(),
            uid: metadata.uid.as_str().into(),
            node: pod.node.as_str().into(),
            labels: Labels::of_pod(&metadata.labels),
            addresses: pod.ip_addrs().collect(),
            ports: ports.into(),
            evidence: Evidence::of(source),
            is_refused: false,
            sets: SmallVec::new(),
            member: OnceCell::new(),
        })
    }

    /// A refused pod has no entry and is in no set. It keeps its addresses, or another pod whose status still shows one
    /// of them would become its owner, and would lend this pod its access.
    pub fn refused(self) -> Self {
        Self {
            node: CompactString::default(),
            labels: Labels::default(),
            ports: Box::default(),
            is_refused: true,
            ..self
        }
    }

    /// Returns whether no selector can tell the two states apart by anything but their labels.
    pub fn differs_only_in_labels(&self, other: &Self) -> bool {
        self.ports == other.ports
            && self.is_refused == other.is_refused
            && self.addresses.is_empty() == other.addresses.is_empty()
    }

    pub fn namespace(&self) -> &str {
        split_id(&self.id).0
    }
}

/// A pod keeps its number for as long as it exists.
#[derive(Default)]
pub struct Pods {
    pods: Slab<Pod>,
    numbers: HashMap<Rc<str>, u32>,
    by_label: LabelIndex,
    namespaces: HashMap<Rc<str>, Labels>,
    owners: AddressOwners,
}

impl Pods {
    /// Adds or replaces a pod. Returns its number, and its earlier state if it had one.
    pub fn insert(&mut self, pod: Pod) -> (u32, Option<Pod>) {
        let Some(number) = self.number(&pod.id) else {
            let number = self.pods.vacant_key() as u32;
            self.owners.insert(&pod.id, &pod.addresses, pod.evidence);
            self.by_label.insert(&label_index::of_pod(&self.facts(&pod)), number);
            self.numbers.insert(pod.id.clone(), number);
            self.pods.insert(pod);
            return (number, None);
        };
        let old = std::mem::replace(&mut self[number], pod);
        let new = &self.pods[number as usize];
        self.owners.remove(&old.id, &old.addresses, old.evidence);
        self.owners.insert(&new.id, &new.addresses, new.evidence);
        if old.labels != new.labels || !old.differs_only_in_labels(new) {
            self.by_label.replace(
                label_index::of_pod(&self.facts(&old)),
                label_index::of_pod(&self.facts(new)),
                number,
            );
        }
        (number, Some(old))
    }

    pub fn remove(&mut self, id: &str) -> Option<Pod> {
        let number = self.numbers.remove(id)?;
        let pod = self.pods.remove(number as usize);
        self.owners.remove(&pod.id, &pod.addresses, pod.evidence);
        self.by_label.remove(&label_index::of_pod(&self.facts(&pod)), number);
        Some(pod)
    }

    /// Sets a namespace's labels, or forgets them. Returns the pods that must be matched again.
    pub fn set_namespace(&mut self, name: &Rc<str>, labels: Option<Labels>) -> Vec<u32> {
        if self.namespaces.get(name) == labels.as_ref() {
            return Vec::new();
        }
        let old_labels = match labels {
            Some(labels) => self.namespaces.insert(name.clone(), labels),
            None => self.namespaces.remove(name),
        };
        let numbers = self.by_label.find(&[label_index::of_namespace(name)]);
        for number in &numbers {
            let new = self.facts(&self[*number]);
            let old = PodFacts { namespace_labels: old_labels.as_ref(), ..new };
            self.by_label.replace(label_index::of_pod(&old), label_index::of_pod(&new), *number);
        }
        numbers
    }

    /// Returns whether the pod of this id is just as given, where `None` means that there is none.
    pub fn has(&self, id: &str, pod: Option<&Pod>) -> bool {
        match (self.number(id).map(|number| &self[number]), pod) {
            (Some(old), Some(new)) => {
                (&old.uid, &old.node, &old.labels, &old.addresses) == (&new.uid, &new.node, &new.labels, &new.addresses)
                    && old.evidence == new.evidence
                    && old.differs_only_in_labels(new)
            }
            (old, new) => old.is_none() && new.is_none(),
        }
    }

    pub fn knows_namespace(&self, name: &str) -> bool {
        self.namespaces.contains_key(name)
    }

    pub fn number(&self, id: &str) -> Option<u32> {
        self.numbers.get(id).copied()
    }

    pub fn contains(&self, number: u32) -> bool {
        self.pods.contains(number as usize)
    }

    pub fn count(&self) -> usize {
        self.pods.len()
    }

    pub fn count_in(&self, namespace: &str) -> usize {
        self.by_label.count(&[label_index::of_namespace(namespace)])
    }

    /// Returns the pods that the selector may match. It matches no others.
    pub fn candidates(&self, selector: &PodSelector) -> Vec<u32> {
        self.by_label.find(&self.by_label.rarest(selector))
    }

    /// Returns the number of matches that the selector counts as. That bounds its keys, and the work of filling its set.
    pub fn matches_of(&self, selector: &PodSelector) -> usize {
        self.by_label.count(&self.by_label.rarest(selector)) * selector.weight()
    }

    /// Returns the part of [`Self::matches_of`] that one namespace's pods can cause.
    pub fn matches_in(&self, namespace: &str, selector: &PodSelector) -> usize {
        if !selector.matches_namespace(namespace, self.namespaces.get(namespace)) {
            return 0;
        }
        let count = |hashes: &[_]| self.by_label.count(hashes);
        count(&label_index::cheapest_in(Some(namespace), selector, count)) * selector.weight()
    }

    pub fn is_match(&self, selector: &PodSelector, pod: &Pod) -> bool {
        !pod.is_refused && selector.matches(&self.facts(pod))
    }

    pub fn facts<'a>(&'a self, pod: &'a Pod) -> PodFacts<'a> {
        let namespace = pod.namespace();
        PodFacts {
            labels: &pod.labels,
            ports: &pod.ports,
            has_address: !pod.addresses.is_empty(),
            namespace,
            namespace_labels: self.namespaces.get(namespace),
        }
    }

    /// Returns the number of the pod that has the address.
    pub fn owner(&self, address: IpAddr) -> Option<u32> {
        self.number(self.owners.owner(address)?)
    }

    pub fn owns(&self, pod: &Pod, address: IpAddr) -> bool {
        self.owners.owner(address) == Some(&pod.id)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.numbers.is_empty() && self.namespaces.is_empty() && self.by_label.is_empty()
    }
}

impl Index<u32> for Pods {
    type Output = Pod;

    fn index(&self, number: u32) -> &Pod {
        &self.pods[number as usize]
    }
}

impl IndexMut<u32> for Pods {
    fn index_mut(&mut self, number: u32) -> &mut Pod {
        &mut self.pods[number as usize]
    }
}
