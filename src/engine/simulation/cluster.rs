//! Simulates a cluster, as the list of all changes to its objects.

use std::collections::{BTreeMap, BTreeSet};

use crate::source::{Item, Scope, Target, Version};

pub const RESOURCES: [&str; 2] = ["pods", "policies"];
/// Together with [`NAMES`], the last namespace lets two objects have the same key in the SFC layout.
pub const NAMESPACES: [&str; 3] = ["a", "b", "a-namespace-b"];
pub const NAMES: [&str; 2] = ["p", "p-namespace-a"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub resource: &'static str,
    pub namespace: &'static str,
    pub name: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Object {
    pub name: Name,
    pub created: i64,
    pub version: u64,
    /// This decides the object's key in the layouts where keys come from contents.
    pub place: u8,
    /// The object cannot be converted.
    pub is_broken: bool,
}

#[derive(Default)]
pub struct Cluster {
    /// The change at position n has the resource version n + 1. `None` is a delete.
    pub changes: Vec<(Name, Option<Object>)>,
    pub objects: BTreeMap<Name, Object>,
    /// No watch can start from before this version.
    pub compacted: u64,
    /// No instance may list or watch these resources and namespaces.
    pub forbidden: BTreeSet<(&'static str, &'static str)>,
}

impl Name {
    pub fn is_in(&self, target: &Target, scope: &Scope) -> bool {
        self.resource == target.plural() && scope.namespace.as_ref().is_none_or(|namespace| namespace == self.namespace)
    }

    pub fn item(&self, version: u64, object: Option<Object>) -> Item {
        let namespace = self.namespace.to_owned();
        let name = self.name.to_owned();
        let created = object.map_or(0, |object| object.created);
        let object = object.map(|object| Box::new(object) as _).ok_or_else(String::new).into();
        Item { namespace, name, created, version: Version::Number(version), object }
    }
}

impl Object {
    /// Makes an object that is only good for working out a key.
    pub fn at(name: Name, place: u8) -> Self {
        Self { name, created: 0, version: 0, place, is_broken: false }
    }
}

impl Cluster {
    pub fn version(&self) -> u64 {
        self.changes.len() as u64
    }

    pub fn put(&mut self, name: Name, place: u8, is_broken: bool) {
        let version = self.version() + 1;
        assert!(version < 256, "a value has one byte for each version");
        let created = self.objects.get(&name).map_or(version as i64, |object| object.created);
        let object = Object { name, created, version, place, is_broken };
        self.objects.insert(name, object);
        self.changes.push((name, Some(object)));
    }

    pub fn delete(&mut self, name: Name) {
        if self.objects.remove(&name).is_some() {
            self.changes.push((name, None));
        }
    }

    pub fn at(&self, version: u64) -> (Name, Option<Object>) {
        self.changes[version as usize - 1]
    }

    pub fn forbids(&self, target: &Target, scope: &Scope) -> bool {
        self.forbidden.iter().any(|(resource, namespace)| Name { resource, namespace, name: "" }.is_in(target, scope))
    }
}
