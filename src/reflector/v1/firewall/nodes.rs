//! Keeps the sets of nodes that cluster-wide policies name as peers. Nodes are few, so each is tried on every selector.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::entries::{Values, encode, member_key};
use super::labels::Labels;
use super::selector::{PodSelector, SetId};
use crate::config::Encoding;
use crate::keyspace::{Key, Value};
use crate::messages::v1::Metadata;
use crate::messages::v1::firewall_entry::{Entry, Member};
use crate::reflector::fields::part;
use crate::reflector::v1::kinds::convert_node;
use crate::source::slim;

#[derive(Default)]
pub struct Nodes {
    nodes: BTreeMap<Rc<str>, Node>,
    selectors: BTreeMap<SetId, Rc<PodSelector>>,
    /// While a node cannot be read, no selector is known to leave it out.
    pub unreadable: BTreeSet<Rc<str>>,
}

#[derive(PartialEq)]
pub struct Node {
    labels: Labels,
    member: Value,
}

impl Node {
    /// Returns `None` for a node that has no address.
    pub fn new(encoding: Encoding, source: &slim::Node) -> Option<Self> {
        let addresses = BTreeSet::from_iter(convert_node(source, Metadata::default()).ip_addrs());
        let ips = Vec::from_iter(addresses.iter().map(ToString::to_string));
        (!ips.is_empty()).then(|| Self {
            labels: Labels::of_pod(&part(&source.metadata).labels),
            member: encode(encoding, Entry::Member(Member { ips, ports: Vec::new() })),
        })
    }

    fn value_in(&self, selector: &PodSelector) -> Option<Value> {
        selector.matches_labels(&self.labels).then(|| self.member.clone())
    }
}

impl Nodes {
    pub fn set_node(&mut self, name: &Rc<str>, new: Option<Node>, values: &mut Values) {
        let old = self.nodes.remove(name);
        for selector in self.selectors.values().filter(|_| old != new) {
            let [before, after] = [&old, &new].map(|node| node.as_ref()?.value_in(selector));
            values.extend((before != after).then(|| (member_key(selector, name), after)));
        }
        self.nodes.extend(new.map(|node| (name.clone(), node)));
    }

    pub fn set_selectors(&mut self, selectors: Vec<Rc<PodSelector>>, values: &mut Values) {
        let new = BTreeMap::from_iter(selectors.into_iter().map(|selector| (selector.id, selector)));
        let old = std::mem::replace(&mut self.selectors, new);
        for (these, others, are_wanted) in [(&self.selectors, &old, true), (&old, &self.selectors, false)] {
            for selector in these.values().filter(|selector| !others.contains_key(&selector.id)) {
                for (name, node) in &self.nodes {
                    let value = node.value_in(selector);
                    values.extend(value.map(|value| (member_key(selector, name), are_wanted.then_some(value))));
                }
            }
        }
    }

    pub fn keys_of(&self, name: &str) -> Vec<Key> {
        self.selectors.values().map(|selector| member_key(selector, name)).collect()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.selectors.is_empty() && self.unreadable.is_empty()
    }
}
