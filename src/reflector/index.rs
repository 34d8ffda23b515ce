//! Defines the index, which is the part of a reflector that turns objects into keys and values.

use std::any::Any;
use std::borrow::Cow;
use std::rc::Rc;
use std::time::Duration;

use crate::keyspace::{Key, Value};
use crate::status::Excess;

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
    pub lost: Vec<Cow<'static, str>>,
    pub no_key: Option<NoKey>,
    pub verdicts: Vec<Verdict>,
}

/// Says whether an object is over a limit.
pub struct Verdict {
    /// A reflector that reads several kinds gives the plural name of the object's kind here. Any other leaves this empty.
    pub kind: &'static str,
    pub id: Rc<str>,
    pub excess: Option<Excess>,
}

/// Says how much of its postponed work an index must do at the end of an engine step.
#[derive(Clone, Copy, PartialEq)]
pub enum Flush {
    /// The first lists have not ended. An index whose keys wait for those lists need not do anything.
    WhileListing,
    /// The keys must now show every object. The limits may still be judged by slightly older numbers of objects.
    AfterEvents,
    /// Every limit must be checked too.
    Everything,
    /// The keys must be consistent after this flush, even if they then allow less than they should.
    UntilConsistent,
}

/// Each of these changes comes with the id of the object, or the name of the namespace, that caused it.
pub type Flushed = Vec<(Rc<str>, Changes)>;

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

    /// This is called at the end of each engine step, for the work that is cheaper to do once for many objects. It must
    /// return soon, and may leave work that can only add keys or delete unused ones for later steps. Such work should
    /// produce no more than `room` keys in this step.
    fn flush(&mut self, _flush: Flush, _now: Duration, _room: usize) -> Flushed {
        Vec::new()
    }

    /// Returns whether readers may see the keys as they are, although work may be left.
    fn is_consistent(&self) -> bool {
        true
    }

    /// If work is left for later steps, this returns the time of the flush that first left the oldest of it.
    fn unfinished_since(&self) -> Option<Duration> {
        None
    }

    /// Returns whether the work that is left may produce this key. If so, the key is not deleted meanwhile.
    fn may_yet_produce(&self, _key: &[u8]) -> bool {
        false
    }

    /// Returns the objects that the index has thrown away to save memory, and now needs again.
    fn forgotten_objects(&self) -> Vec<Rc<str>> {
        Vec::new()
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

    /// Returns whether the key is part of a denial. Even its delete may then allow more, so it stays as it is while an
    /// input is broken.
    fn may_deny(&self, _key: &[u8]) -> bool {
        false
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
