//! Builds a reflector whose keys are computed from several kinds together.
//!
//! A join is a type that implements [`Join`], and [`Handler`] once for each kind that it reads. This file turns those
//! typed methods into the one [`Index`] that the engine drives.

use std::any::Any;
use std::rc::Rc;
use std::time::Duration;

use super::definition::Resource;
use super::fields::downcast;
use super::index::{Changes, Flush, Flushed, Index, NewIndex, ObjectName, SourceObject};
use crate::keyspace::{Key, Value};
use crate::source::{Slim, Target};

/// The defaults suit a join that does all its work at once. [`Index`] explains each method.
pub trait Join: 'static {
    fn flush(&mut self, _flush: Flush, _now: Duration, _room: usize) -> Flushed {
        Vec::new()
    }

    fn is_consistent(&self) -> bool {
        true
    }

    fn unfinished_since(&self) -> Option<Duration> {
        None
    }

    fn may_yet_produce(&self, _key: &[u8]) -> bool {
        false
    }

    fn restrict(&self, _stored: &[u8], _wanted: &[u8]) -> Option<Value> {
        None
    }

    fn may_deny(&self, _key: &[u8]) -> bool {
        false
    }
}

/// Defines what a join does with the objects of the kind `K`. An `id` is `namespace/name`, or `name`.
pub trait Handler<K: Any>: Join {
    /// If this is true, a cluster that does not serve the kind has no such objects, and the join does not wait.
    const IS_OPTIONAL: bool = false;

    /// Handles an object that is new or has changed.
    fn apply(&mut self, id: &Rc<str>, object: &K, changes: &mut Changes);

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes);

    /// Handles an object that exists but cannot be read. The engine calls this only for a join that fails closed.
    fn mark_unreadable(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.delete(id, changes);
    }

    /// Returns the keys that are about this object, for `ksr explain`.
    fn keys_of(&self, _id: &str) -> Vec<Key> {
        Vec::new()
    }
}

/// Lists the kinds that the join `J` reads, in order.
pub struct JoinBuilder<J> {
    resources: Vec<Resource>,
    handlers: Vec<ErasedHandler<J>>,
}

type Apply<J> = fn(&mut J, &Rc<str>, &dyn Any, &mut Changes) -> Result<(), String>;

/// Holds the methods of one [`Handler`], with the kind erased.
struct ErasedHandler<J> {
    apply: Apply<J>,
    delete: fn(&mut J, &Rc<str>, &mut Changes),
    mark_unreadable: fn(&mut J, &Rc<str>, &mut Changes),
    keys_of: fn(&J, &str) -> Vec<Key>,
}

struct JoinIndex<J> {
    join: J,
    handlers: Rc<[ErasedHandler<J>]>,
}

impl<J: Join> JoinBuilder<J> {
    pub fn new() -> Self {
        Self { resources: Vec::new(), handlers: Vec::new() }
    }

    pub fn with<K: Slim>(self) -> Self
    where
        J: Handler<K>,
    {
        self.with_target::<K>(Target::BuiltIn(K::RESOURCE))
    }

    /// Adds any resource. `K` is `Json` for a custom resource.
    pub fn with_target<K: Any>(mut self, target: Target) -> Self
    where
        J: Handler<K>,
    {
        self.resources.push(Resource { is_optional: J::IS_OPTIONAL, ..Resource::all(target) });
        self.handlers.push(ErasedHandler {
            apply: |join, id, object, changes| downcast::<K>(object).map(|object| join.apply(id, object, changes)),
            delete: J::delete,
            mark_unreadable: J::mark_unreadable,
            keys_of: J::keys_of,
        });
        self
    }

    /// Returns the resources to read and a function that makes the index. `new_join` makes a join that has seen no
    /// objects.
    pub fn finish(self, new_join: impl Fn() -> J + 'static) -> (Vec<Resource>, NewIndex) {
        let handlers: Rc<[_]> = self.handlers.into();
        (self.resources, Box::new(move || Box::new(JoinIndex { join: new_join(), handlers: handlers.clone() })))
    }
}

impl<J: Join> Index for JoinIndex<J> {
    fn apply(&mut self, source: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        (self.handlers[source.name.resource].apply)(&mut self.join, &source.name.id, object, changes)
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        (self.handlers[name.resource].delete)(&mut self.join, &name.id, changes);
    }

    fn mark_unreadable(&mut self, name: &ObjectName, changes: &mut Changes) {
        (self.handlers[name.resource].mark_unreadable)(&mut self.join, &name.id, changes);
    }

    fn flush(&mut self, flush: Flush, now: Duration, room: usize) -> Flushed {
        self.join.flush(flush, now, room)
    }

    fn is_consistent(&self) -> bool {
        self.join.is_consistent()
    }

    fn unfinished_since(&self) -> Option<Duration> {
        self.join.unfinished_since()
    }

    fn may_yet_produce(&self, key: &[u8]) -> bool {
        self.join.may_yet_produce(key)
    }

    fn restrict(&self, stored: &[u8], wanted: &[u8]) -> Option<Value> {
        self.join.restrict(stored, wanted)
    }

    fn may_deny(&self, key: &[u8]) -> bool {
        self.join.may_deny(key)
    }

    fn keys_of(&self, name: &ObjectName) -> Vec<Key> {
        (self.handlers[name.resource].keys_of)(&self.join, &name.id)
    }
}
