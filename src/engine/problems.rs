//! Tracks the objects that a reflector cannot convert, or cannot store in full.

use std::collections::BTreeMap;

use crate::reflector::{ObjectName, SourceObject};
use crate::source::UNKNOWN_VERSION;

#[derive(Default)]
pub struct Problems {
    failing: BTreeMap<ObjectName, Failing>,
    lossy: BTreeMap<ObjectName, String>,
    /// This process may not have seen the last good state of these failing objects. etcd may hold that state, so
    /// their keys are left as they are. The value is the object's creation time.
    unknown_past: BTreeMap<ObjectName, i64>,
}

struct Failing {
    why: String,
    version: u64,
}

/// Where an object was seen, and at which resource version. A watch shows every state, and a list only the latest.
#[derive(Clone, Copy, PartialEq)]
pub enum SeenIn {
    List(u64),
    Watch(u64),
}

/// With this, a failure never causes the object's stored keys to be kept.
pub const NO_SKIPPED_STATE: SeenIn = SeenIn::Watch(0);

impl Problems {
    /// Records that the object cannot be converted. Returns whether the reason is new.
    pub fn failed(&mut self, source: &SourceObject, seen_in: SeenIn, why: &str) -> bool {
        let (SeenIn::List(version) | SeenIn::Watch(version)) = seen_in;
        self.lossy.remove(&source.name);
        let before = self.failing.insert(source.name.clone(), Failing { why: why.to_owned(), version });
        if seen_in == SeenIn::List(version)
            && before.as_ref().is_none_or(|before| before.version != version || version == UNKNOWN_VERSION)
        {
            self.unknown_past.insert(source.name.clone(), source.created);
        }
        before.is_none_or(|before| before.why != why)
    }

    /// Records what the schema could not express of an object. Returns whether that is new.
    pub fn lost(&mut self, name: &ObjectName, lost: &str) -> bool {
        if lost.is_empty() {
            self.lossy.remove(name);
            return false;
        }
        self.lossy.insert(name.clone(), lost.to_owned()).as_deref() != Some(lost)
    }

    /// The object has been converted, or is gone. Returns whether its keys were being left as they are.
    pub fn cease_failing(&mut self, name: &ObjectName) -> bool {
        self.failing.remove(name);
        self.unknown_past.remove(name).is_some()
    }

    pub fn has_unknown_past(&self, name: &ObjectName) -> bool {
        self.unknown_past.contains_key(name)
    }

    pub fn keeps_any_keys(&self) -> bool {
        !self.unknown_past.is_empty()
    }

    /// Returns the object of the first resource that has this id, if its keys are left as they are.
    pub fn kept_object(&self, id: &str) -> Option<SourceObject> {
        let name = ObjectName { resource: 0, id: id.into() };
        Some(SourceObject { created: *self.unknown_past.get(&name)?, name })
    }

    pub fn failing(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.failing.iter().map(|(name, failing)| (&*name.id, failing.why.as_str()))
    }

    pub fn lossy(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.lossy.iter().map(|(name, lost)| (&*name.id, lost.as_str()))
    }
}
