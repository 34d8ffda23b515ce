//! Defines the index, which is the part of a reflector that turns objects into keys and values.

use std::any::Any;
use std::rc::Rc;

use crate::keyspace::{Key, Value};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    /// This is the position of the object's resource among the reflector's resources.
    pub resource: usize,
    /// The id is `namespace/name`, or `name`.
    pub id: Rc<str>,
}

/// Identifies an object that produces keys. If two objects produce the same key, the older one wins. If they have the
/// same age, the first by name wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceObject {
    pub created: i64,
    pub name: ObjectName,
}

/// A function of this type makes an empty index.
pub type NewIndex = Box<dyn Fn() -> Box<dyn Index>>;

pub type SourceObjects<'a> = Box<dyn DoubleEndedIterator<Item = &'a SourceObject> + 'a>;

/// Collects the effects that a change to one object has on the keys.
#[derive(Default)]
pub struct Changes {
    /// Each key that the change touches is listed with its new value. `None` deletes the key.
    pub values: Vec<(Key, Option<Value>)>,
    /// The object has begun to produce these keys. Only an index with owner records fills this in.
    pub acquired: Vec<Key>,
    /// The object has ceased to produce these keys.
    pub released: Vec<Key>,
    /// Each message names a part of the object that the schema cannot express.
    pub lost: Vec<&'static str>,
    pub no_key: Option<NoKey>,
}

/// States why an object produces no key, though nothing is wrong with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoKey {
    Filter,
    NoEntries,
    /// A rule of the schema leaves the object out, and the text explains that rule.
    Rule(&'static str),
}

/// An index is the state that a reflector keeps between events. It has no I/O and no clock, and the same objects
/// produce the same keys and bytes in whatever order they arrive.
pub trait Index {
    /// Handles an object that is new or has changed. After an error, the object's keys stay as they were.
    fn apply(&mut self, source: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String>;

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes);

    /// Handles an object that exists but cannot be applied. The index must stop using its last version of the object.
    ///
    /// With `ErrorPolicy::KeepKeys`, this is called when that version may be older than the one in etcd, and the engine
    /// then leaves the object's stored keys alone. With `ErrorPolicy::FailClosed`, it is called for every failure.
    fn mark_unreadable(&mut self, name: &ObjectName, changes: &mut Changes) {
        self.delete(name, changes);
    }

    /// Returns the objects that produce a key, with the winner first. The result is empty if the key names its object.
    fn source_objects(&self, _key: &[u8]) -> SourceObjects<'_> {
        Box::new(std::iter::empty())
    }

    /// Returns a value that allows only what both the stored and the wanted value allow. The engine writes that value
    /// while an input is broken. If the result is `None`, the key waits until the input has recovered.
    fn restrict(&self, _stored: &[u8], _wanted: &[u8]) -> Option<Value> {
        None
    }

    /// Returns the derived keys that are about this object.
    fn keys_of(&self, _name: &ObjectName) -> Vec<Key> {
        Vec::new()
    }

    /// Returns the keys for which several objects produce different values.
    fn conflicts(&self) -> Vec<Key> {
        Vec::new()
    }
}
