//! Tracks the objects that a reflector refuses because they are over a limit, for the log, the status and the commands.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::rc::Rc;

use crate::keyspace::split_id;
use crate::reflector::Verdict;
use crate::status::Excess;

/// This is an object's id and its kind. The id comes first, so that a namespace's objects are next to each other.
type Object = (Rc<str>, &'static str);

#[derive(Default)]
pub struct OverLimit {
    objects: BTreeMap<Object, Excess>,
    unlogged: BTreeSet<Object>,
}

impl OverLimit {
    pub fn record(&mut self, Verdict { kind, id, excess }: Verdict) {
        let object = (id, kind);
        let Some(excess) = excess else {
            self.objects.remove(&object);
            self.unlogged.remove(&object);
            return;
        };
        // The numbers change with the cluster, so an object is logged again only if it is over another limit.
        if self.objects.insert(object.clone(), excess).is_none_or(|old| old.limit != excess.limit) {
            self.unlogged.insert(object);
        }
    }

    pub fn take_unlogged(&mut self, most: usize) -> Vec<(String, Excess)> {
        let objects = std::iter::from_fn(|| self.unlogged.pop_first()).take(most);
        objects.map(|object| (object.0.to_string(), self.objects[&object])).collect()
    }

    pub fn count(&self) -> usize {
        self.objects.len()
    }

    pub fn all(&self) -> impl Iterator<Item = (String, Excess)> {
        self.objects.iter().map(|(object, excess)| (object.0.to_string(), *excess))
    }

    /// Returns the first few objects of each namespace, so that one namespace's objects do not hide all others.
    pub fn sample(&self, per_namespace: usize) -> impl Iterator<Item = (String, Excess)> {
        let first_of_each = std::iter::successors(self.objects.keys().next(), |last| {
            // The character '0' follows '/', so this skips the rest of the namespace.
            let from = match split_id(&last.0).0 {
                "" => Bound::Excluded((*last).clone()),
                namespace => Bound::Included((format!("{namespace}0").into(), "")),
            };
            self.objects.range((from, Bound::Unbounded)).next().map(|(object, _)| object)
        });
        first_of_each.flat_map(move |first| {
            let namespace = split_id(&first.0).0;
            let objects =
                self.objects.range(first.clone()..).take(if namespace.is_empty() { 1 } else { per_namespace });
            let objects = objects.take_while(move |((id, _), _)| split_id(id).0 == namespace);
            objects.map(|(object, excess)| (object.0.to_string(), *excess))
        })
    }

    /// Returns the excess of the object. `kind` is ignored by a reflector that reads only one kind.
    pub fn get(&self, kind: &str, id: &str) -> Option<Excess> {
        let mut objects = self.objects.range((Rc::from(id), "")..).take_while(|((other, _), _)| **other == *id);
        objects.find(|((_, other), _)| other.is_empty() || *other == kind).map(|(_, excess)| *excess)
    }
}
