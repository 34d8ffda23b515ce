//! How a reflector's objects become keys.

use std::any::Any;
use std::rc::Rc;

use crate::keyspace::{Key, Value};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    /// Which of the reflector's resources it is of.
    pub resource: usize,
    /// `namespace/name`, or `name`.
    pub id: Rc<str>,
}

/// An object that gives keys. Where two give the same key the lesser wins: the older, then by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceObject {
    pub created: i64,
    pub name: ObjectName,
}

pub type SourceObjects<'a> = Box<dyn DoubleEndedIterator<Item = &'a SourceObject> + 'a>;

/// What a change to one object does to the keys.
#[derive(Default)]
pub struct Changes {
    /// What each key that it touches should now hold.
    pub values: Vec<(Key, Option<Value>)>,
    /// The keys that the object has begun to give and has ceased to give, where that is recorded.
    pub given: Vec<Key>,
    pub released: Vec<Key>,
    /// What the schema could not say of the object.
    pub lost: Vec<&'static str>,
    pub no_key: Option<NoKey>,
}

/// Why an object gives no key, though nothing is wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoKey {
    Filter,
    NoEntries,
    /// The schema's own rule, in words.
    Rule(&'static str),
}

/// The state that a reflector keeps between events. It has no I/O and no clock, and the same objects
/// give the same keys and bytes in whatever order they come.
///
/// Where a reflector joins several resources, every key depends on every input, so none is written
/// until all are listed.
pub trait Index {
    /// The object exists, and is like this. After an error, its keys stay as they were.
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String>;

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes);

    /// A list shows that the object exists, but it cannot be applied, and states of it may have been
    /// missed. What the index has of it may be older than etcd, so it must not be used.
    ///
    /// The engine leaves the stored keys of such an object alone only where a key's name or owner
    /// record leads to it. A join has to give values that are safe without it, and is told of every
    /// object that fails.
    fn lose_track(&mut self, source_object: &SourceObject, changes: &mut Changes);

    /// The objects that give a key, the winner first, if the key itself does not say.
    fn source_objects(&self, _key: &[u8]) -> SourceObjects<'_> {
        Box::new(std::iter::empty())
    }

    /// For a join that has a broken input: a value that allows only what both of these allow. With `None`, the key
    /// waits until the input is back.
    fn restrict(&self, _stored: &[u8], _wanted: &[u8]) -> Option<Value> {
        None
    }

    /// For a join, the keys that are about this object.
    fn keys_of(&self, _name: &ObjectName) -> Vec<Key> {
        Vec::new()
    }

    /// The keys that several objects give different values.
    fn conflicts(&self) -> Vec<Key> {
        Vec::new()
    }
}
