//! Puts pod and namespace selectors into a normal form, so that selectors which mean the same share one set.

use crate::messages::v1::Selector;
use crate::messages::v1::selector::Operator;

/// Every namespace has this label, so "in this namespace" is a condition like any other.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// The labels are sorted by key.
#[derive(Clone, PartialEq)]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl Labels {
    pub fn new<'a>(labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut labels: Box<[_]> = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        labels.sort();
        Self(labels)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.binary_search_by(|(each, _)| (**each).cmp(key)).ok().map(|index| &*self.0[index].1)
    }
}

/// The facts about a pod that a selection is matched against.
pub struct PodFacts<'a> {
    pub labels: &'a Labels,
    pub namespace: &'a str,
    /// These are the namespace's labels, without its name. They are `None` while the namespace is not known.
    pub namespace_labels: Option<&'a Labels>,
}

#[derive(Clone, Copy, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Pod,
    Namespace,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Requirement {
    pub subject: Subject,
    pub key: Box<str>,
    pub operator: Operator,
    /// The values are sorted.
    pub values: Box<[Box<str>]>,
}

#[derive(Clone, Default)]
pub struct PodSelector {
    /// A pod must meet all of these, which are sorted.
    pub requirements: Vec<Requirement>,
    /// Unless this sorted list is empty, a pod must have a port with one of these names.
    pub port_names: Vec<String>,
}

/// The id is the first half of a SHA-256 hash, so that no tenant can make up a selector with another's id.
#[derive(Clone, Copy, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct SetId([u8; 16]);

impl std::fmt::Display for SetId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl PodSelector {
    pub fn in_namespace(namespace: &str) -> Self {
        let name = Requirement::new(Subject::Namespace, NAME_LABEL, Operator::In, [namespace]);
        Self { requirements: vec![name], port_names: Vec::new() }
    }

    /// Adds the selector's requirements. Returns `false` if one was not understood, and has been left out.
    pub fn require(&mut self, subject: Subject, selector: &Selector) -> bool {
        for (key, value) in &selector.match_labels {
            self.requirements.push(Requirement::new(subject, key, Operator::In, [value.as_str()]));
        }
        let mut is_understood = true;
        for each in &selector.match_expressions {
            let values = each.values.iter().map(String::as_str);
            match each.operator() {
                Operator::Unrecognized => is_understood = false,
                operator => self.requirements.push(Requirement::new(subject, &each.key, operator, values)),
            }
        }
        self.requirements.sort();
        self.requirements.dedup();
        self.requirements.shrink_to_fit();
        is_understood
    }

    /// Set ids are part of the stored keys, so a change to this function would rewrite every key at an upgrade.
    pub fn id(&self) -> SetId {
        let mut hash = openssl::sha::Sha256::new();
        let mut add = |tag: u8, text: &str| {
            hash.update(&[tag]);
            hash.update(&(text.len() as u64).to_be_bytes());
            hash.update(text.as_bytes());
        };
        for Requirement { subject, key, operator, values } in &self.requirements {
            add(if *subject == Subject::Pod { b'p' } else { b'n' }, key);
            add(b'o', operator.as_str_name());
            values.iter().for_each(|value| add(b'v', value));
        }
        self.port_names.iter().for_each(|name| add(b'#', name));
        let hash = hash.finish();
        SetId(std::array::from_fn(|index| hash[index]))
    }

    pub fn matches<'a>(&self, pod: &PodFacts, mut port_names: impl Iterator<Item = &'a String>) -> bool {
        self.requirements.iter().all(|requirement| requirement.is_met_by(pod))
            && (self.port_names.is_empty() || port_names.any(|name| self.port_names.binary_search(name).is_ok()))
    }
}

impl Requirement {
    fn new<'a>(subject: Subject, key: &str, operator: Operator, values: impl IntoIterator<Item = &'a str>) -> Self {
        let mut values: Vec<_> = values.into_iter().map(Box::from).collect();
        values.sort();
        values.dedup();
        Self { subject, key: key.into(), operator, values: values.into() }
    }

    fn is_met_by(&self, pod: &PodFacts) -> bool {
        let value = match (self.subject, pod.namespace_labels) {
            (Subject::Pod, _) => pod.labels.get(&self.key),
            (Subject::Namespace, _) if &*self.key == NAME_LABEL => Some(pod.namespace),
            (Subject::Namespace, Some(labels)) => labels.get(&self.key),
            // An unknown namespace may have any label, so it does not even meet `DoesNotExist`.
            (Subject::Namespace, None) => return false,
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
