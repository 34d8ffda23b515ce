//! Stores the labels of a pod or a namespace compactly, because the firewall keeps those of every pod.

use std::collections::BTreeMap;

/// Every namespace has this label, so "in this namespace" is a requirement like any other.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Default, PartialEq)]
pub struct Labels {
    /// This is each key followed by its value, in the order of the keys.
    text: Box<str>,
    /// For each label, these are the offsets in `text` of its key, of its value, and of its end.
    offsets: Box<[[u32; 3]]>,
}

impl Labels {
    pub fn of_pod(labels: &BTreeMap<String, String>) -> Self {
        Self::new(labels.iter())
    }

    /// Leaves out [`NAME_LABEL`], because selectors are matched against the namespace's name itself.
    pub fn of_namespace(labels: &BTreeMap<String, String>) -> Self {
        Self::new(labels.iter().filter(|(key, _)| *key != NAME_LABEL))
    }

    fn new<'a>(labels: impl Iterator<Item = (&'a String, &'a String)> + Clone) -> Self {
        let mut text = String::with_capacity(labels.clone().map(|(key, value)| key.len() + value.len()).sum());
        let mut offsets = Vec::with_capacity(labels.clone().count());
        for (key, value) in labels {
            let start = text.len();
            text.extend([key.as_str(), value]);
            offsets.push([start, start + key.len(), text.len()].map(|offset| offset as u32));
        }
        Self { text: text.into(), offsets: offsets.into() }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.offsets.iter().map(|offsets| self.label(offsets))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let position = self.offsets.binary_search_by(|offsets| self.label(offsets).0.cmp(key)).ok()?;
        Some(self.label(&self.offsets[position]).1)
    }

    /// Returns the keys that only one of the two has, or that have different values. A key may come twice.
    pub fn changed_keys<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        let only_in = |one: &'a Self, other: &'a Self| one.iter().filter(|(key, value)| other.get(key) != Some(value));
        only_in(self, other).chain(only_in(other, self)).map(|(key, _)| key)
    }

    fn label(&self, offsets: &[u32; 3]) -> (&str, &str) {
        let [key, value, end] = offsets.map(|offset| offset as usize);
        (&self.text[key..value], &self.text[value..end])
    }
}
