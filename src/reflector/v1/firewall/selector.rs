//! Puts pod and namespace selectors into a normal form, so that selectors which mean the same share one set.

use std::rc::Rc;

use compact_str::CompactString;
use smallvec::SmallVec;

use super::labels::{Labels, NAME_LABEL};
use crate::messages::v1::Selector;
use crate::messages::v1::firewall_entry::NamedPort;
use crate::messages::v1::selector::Operator;

/// Each time that a selector has this many requirements and port names, it counts as one more selector.
const TERMS_PER_WEIGHT: usize = 16;
/// These are about the bytes of memory that a selector, a requirement and a value take besides their text. A value's
/// bytes include its place in the index of selectors.
const SELECTOR_BYTES: usize = 192;
const REQUIREMENT_BYTES: usize = 64;
const VALUE_BYTES: usize = 96;

/// A selector is matched against these facts about a pod.
#[derive(Clone, Copy)]
pub struct PodFacts<'a> {
    pub labels: &'a Labels,
    pub ports: &'a [NamedPort],
    pub has_address: bool,
    pub namespace: &'a str,
    /// The namespace's labels are `None` while the namespace is not known.
    pub namespace_labels: Option<&'a Labels>,
}

#[derive(Clone, Copy, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum LabelOwner {
    Pod,
    Namespace,
}

/// A cluster can have a hundred thousand of these, so the usual short key and single value need no allocation.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Requirement {
    pub owner: LabelOwner,
    pub key: CompactString,
    pub operator: Operator,
    /// The values are sorted.
    pub values: SmallVec<[CompactString; 1]>,
}

/// Selectors share a set only if they have the same purpose, so a key's name says whether it may be part of a denial.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// The pods are a NetworkPolicy's own, or the peers of a rule that allows traffic. The set of all pods has this purpose
    /// in a denial too, because it is the largest, and both kinds of rule often name it.
    #[default]
    Allowed,
    AllowedNodes,
    /// The pods are the peers of a `Deny` or a `Pass`.
    Denied,
    DeniedNodes,
    /// The pods are the subject of a cluster-wide policy, in this and the following cases.
    Admin,
    BaselineIngress,
    BaselineEgress,
}

impl Purpose {
    /// A set's name is this, followed by its id.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Allowed => "",
            Self::AllowedNodes => "nodes-",
            Self::Denied => "deny-",
            Self::DeniedNodes => "deny-nodes-",
            Self::Admin => "admin-",
            Self::BaselineIngress => "baseline-ingress-",
            Self::BaselineEgress => "baseline-egress-",
        }
    }

    pub fn of_set(name: &str) -> Self {
        let others = [
            Self::AllowedNodes,
            Self::DeniedNodes,
            Self::Denied,
            Self::Admin,
            Self::BaselineIngress,
            Self::BaselineEgress,
        ];
        others.into_iter().find(|each| name.starts_with(each.prefix())).unwrap_or_default()
    }

    pub fn is_for_nodes(self) -> bool {
        matches!(self, Self::AllowedNodes | Self::DeniedNodes)
    }

    pub fn is_cluster_subject(self) -> bool {
        matches!(self, Self::Admin | Self::BaselineIngress | Self::BaselineEgress)
    }

    pub fn may_deny(self) -> bool {
        !matches!(self, Self::Allowed | Self::AllowedNodes)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct PodSelector {
    /// The id is set by [`Self::finish`].
    pub id: SetId,
    pub purpose: Purpose,
    /// A pod must meet all of these, which are sorted.
    pub requirements: Vec<Requirement>,
    /// Unless this sorted list is empty, a pod must have a port with one of these names.
    pub port_names: Box<[String]>,
}

/// The id is the first half of a SHA-256 hash, so that no tenant can make up a selector with another's id.
#[derive(Clone, Copy, Default, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct SetId([u8; 16]);

impl SetId {
    pub fn parse(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(|number| Self(number.to_be_bytes()))
    }
}

impl std::fmt::Display for SetId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl PodSelector {
    pub fn in_namespace(namespace: &str) -> Self {
        let name = Requirement::new(LabelOwner::Namespace, NAME_LABEL, Operator::In, [namespace]);
        Self { requirements: vec![name], ..Self::default() }
    }

    /// Adds the selector's requirements. Returns `false` if one was not understood, and has been left out.
    pub fn require(&mut self, owner: LabelOwner, selector: &Selector) -> bool {
        for (key, value) in &selector.match_labels {
            self.requirements.push(Requirement::new(owner, key, Operator::In, [value.as_str()]));
        }
        let mut is_understood = true;
        for each in &selector.match_expressions {
            let values = each.values.iter().map(String::as_str);
            match each.operator() {
                Operator::Unrecognized => is_understood = false,
                operator => self.requirements.push(Requirement::new(owner, &each.key, operator, values)),
            }
        }
        self.requirements.sort();
        self.requirements.dedup();
        self.requirements.shrink_to_fit();
        is_understood
    }

    /// Gives the selector its id. Ids are part of the stored keys, so a change to this function would rewrite every key at an upgrade.
    pub fn finish(self) -> Rc<Self> {
        let mut hash = openssl::sha::Sha256::new();
        let mut add = |tag: u8, text: &str| {
            hash.update(&[tag]);
            hash.update(&(text.len() as u64).to_be_bytes());
            hash.update(text.as_bytes());
        };
        for Requirement { owner, key, operator, values } in &self.requirements {
            add(if *owner == LabelOwner::Pod { b'p' } else { b'n' }, key);
            add(b'o', operator.as_str_name());
            values.iter().for_each(|value| add(b'v', value));
        }
        self.port_names.iter().for_each(|name| add(b'#', name));
        if self.purpose != Purpose::Allowed {
            add(b'u', self.purpose.prefix());
        }
        let hash = hash.finish();
        Rc::new(Self { id: SetId(std::array::from_fn(|index| hash[index])), ..self })
    }

    pub fn set_name(&self) -> String {
        format!("{}{}", self.purpose.prefix(), self.id)
    }

    /// Returns whether a node's labels meet the requirements, which a selector of nodes states as if on a pod's.
    pub fn matches_labels(&self, labels: &Labels) -> bool {
        let facts = PodFacts { labels, ports: &[], has_address: true, namespace: "", namespace_labels: None };
        self.matches(&facts)
    }

    /// A pod without an address is never a peer, so it matches only the selectors that may be a policy's subject.
    pub fn matches(&self, pod: &PodFacts) -> bool {
        (pod.has_address || self.only_namespace().is_some() || self.purpose.is_cluster_subject())
            && self.requirements.iter().all(|requirement| requirement.is_met_by(pod))
            && (self.port_names.is_empty() || self.named_ports(pod.ports).next().is_some())
    }

    /// Returns whether a namespace meets the requirements on namespaces. `labels` is `None` if it is not known.
    pub fn matches_namespace(&self, namespace: &str, namespace_labels: Option<&Labels>) -> bool {
        let facts =
            PodFacts { labels: &Labels::default(), ports: &[], has_address: false, namespace, namespace_labels };
        self.requirements.iter().all(|each| each.owner == LabelOwner::Pod || each.is_met_by(&facts))
    }

    /// Returns those of a pod's ports whose names the selector lists.
    pub fn named_ports<'a>(&self, ports: &'a [NamedPort]) -> impl Iterator<Item = &'a NamedPort> {
        let ports = if self.port_names.is_empty() { &[] } else { ports };
        ports.iter().filter(|port| self.port_names.binary_search(&port.name).is_ok())
    }

    /// Returns the namespace that the selector is confined to, if it names exactly one.
    pub fn only_namespace(&self) -> Option<&str> {
        self.requirements.iter().find_map(|each| match (each.owner, &*each.key, each.operator, &*each.values) {
            (LabelOwner::Namespace, NAME_LABEL, Operator::In, [name]) => Some(&**name),
            _ => None,
        })
    }

    pub fn has_all_pods(&self) -> bool {
        self.requirements.is_empty() && self.port_names.is_empty() && !self.purpose.is_for_nodes()
    }

    /// A broad selector requires no label to have a certain value, and no port to have a certain name.
    pub fn is_broad(&self) -> bool {
        self.port_names.is_empty() && self.requirements.iter().all(|each| each.operator != Operator::In)
    }

    /// Returns how many ordinary selectors this one counts as, since a long one takes longer to match.
    pub fn weight(&self) -> usize {
        1 + (self.requirements.len() + self.port_names.len()) / TERMS_PER_WEIGHT
    }

    /// Returns roughly how many bytes of memory the selector takes.
    pub fn size(&self) -> usize {
        let values = self.requirements.iter().flat_map(|each| &each.values).map(|value| &**value);
        let texts: usize = values.chain(self.port_names.iter().map(String::as_str)).map(size_of_value).sum();
        SELECTOR_BYTES + texts + self.requirements.iter().map(|each| REQUIREMENT_BYTES + each.key.len()).sum::<usize>()
    }
}

/// Returns roughly how many bytes of memory a label's value or a port's name takes in a selector.
pub fn size_of_value(text: &str) -> usize {
    VALUE_BYTES + text.len()
}

impl Requirement {
    fn new<'a>(owner: LabelOwner, key: &str, operator: Operator, values: impl IntoIterator<Item = &'a str>) -> Self {
        let mut values: SmallVec<_> = values.into_iter().map(CompactString::from).collect();
        values.sort();
        values.dedup();
        values.shrink_to_fit();
        let key = if key == NAME_LABEL { CompactString::const_new(NAME_LABEL) } else { key.into() };
        Self { owner, key, operator, values }
    }

    fn is_met_by(&self, pod: &PodFacts) -> bool {
        let value = match (self.owner, pod.namespace_labels) {
            (LabelOwner::Pod, _) => pod.labels.get(&self.key),
            (LabelOwner::Namespace, _) if &*self.key == NAME_LABEL => Some(pod.namespace),
            (LabelOwner::Namespace, Some(labels)) => labels.get(&self.key),
            // An unknown namespace may have any label, so it does not even meet `DoesNotExist`.
            (LabelOwner::Namespace, None) => return false,
        };
        let is_listed = || value.is_some_and(|value| self.values.binary_search_by(|each| (**each).cmp(value)).is_ok());
        match self.operator {
            Operator::In => is_listed(),
            Operator::NotIn => !is_listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Unrecognized => false,
        }
    }
}
