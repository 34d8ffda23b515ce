//! Wraps the index of a custom reflector, and takes away the keys of the objects that are over its limits on size.
//!
//! Only the size of such an object stays in memory. If the object fits again, its input must be listed again.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::index::{Changes, Flush, Flushed, Index, NewIndex, ObjectName, SourceObject, SourceObjects, Verdict};
use super::size_limits::{Cost, SizeLimits};
use crate::config::CustomEntry;
use crate::keyspace::Key;
use crate::status::Limit;

/// Only the objects of the first resource have keys, and so limits.
const LIMITED: usize = 0;
const GROWTH: Limit =
    Limit { setting: "max-growth-mib", measure: "bytes that the entry adds to the objects of the namespace" };
const SIZE: Limit = Limit { setting: "max-size-mib", measure: "bytes in all the entry's keys and values" };
/// An object of this size is checked before its keys are made. The smaller ones of an engine step are checked together.
const LARGE_OBJECT: usize = 256 << 10;

/// This returns what an object of the first resource costs, or `None` if it has no keys.
type Measure = Rc<dyn Fn(&dyn Any) -> Result<Option<Cost>, String>>;

pub fn limited_index(
    entry: &CustomEntry,
    new_inner: NewIndex,
    measure: impl Fn(&dyn Any) -> Result<Option<Cost>, String> + 'static,
) -> NewIndex {
    let measure: Measure = Rc::new(measure);
    let growth = (GROWTH, entry.max_growth_mib() << 20);
    let size = (SIZE, entry.max_size_mib() << 20);
    Box::new(move || {
        Box::new(LimitedIndex {
            inner: new_inner(),
            measure: measure.clone(),
            limits: SizeLimits::new(growth, size),
            to_review: BTreeSet::new(),
            dropped: BTreeSet::new(),
        })
    })
}

struct LimitedIndex {
    inner: Box<dyn Index>,
    measure: Measure,
    limits: SizeLimits,
    /// These objects may have gone over a limit since the last flush.
    to_review: BTreeSet<Rc<str>>,
    /// The inner index does not have these objects.
    dropped: BTreeSet<Rc<str>>,
}

impl LimitedIndex {
    /// Takes away the object's keys if it is over a limit. Returns whether it is.
    fn drop_if_over_limit(&mut self, id: &Rc<str>, changes: &mut Changes) -> bool {
        let Some(excess) = self.limits.excess(id) else { return false };
        self.inner.delete(&ObjectName { resource: LIMITED, id: id.clone() }, changes);
        self.dropped.insert(id.clone());
        changes.verdicts.push(Verdict { kind: "", id: id.clone(), excess: Some(excess) });
        true
    }

    fn forget_drop(&mut self, id: &Rc<str>, changes: &mut Changes) {
        changes.verdicts.extend(self.dropped.take(id).map(|id| Verdict { kind: "", id, excess: None }));
    }
}

impl Index for LimitedIndex {
    fn apply(&mut self, source: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        if source.name.resource != LIMITED {
            return self.inner.apply(source, object, changes);
        }
        let id = &source.name.id;
        let cost = (self.measure)(object)?;
        self.limits.set(id, cost);
        if cost.is_some_and(|cost| cost.in_total as usize >= LARGE_OBJECT) {
            self.to_review.extend(self.limits.check());
            if self.drop_if_over_limit(id, changes) {
                return Ok(());
            }
        } else if self.limits.excess(id).is_some() {
            self.to_review.insert(id.clone());
        }
        self.forget_drop(id, changes);
        self.inner.apply(source, object, changes)
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        if name.resource == LIMITED {
            self.limits.set(&name.id, None);
            self.forget_drop(&name.id, changes);
        }
        self.inner.delete(name, changes);
    }

    fn flush(&mut self, flush: Flush, now: Duration, room: usize) -> Flushed {
        self.to_review.extend(self.limits.check());
        let mut flushed = Vec::new();
        for id in std::mem::take(&mut self.to_review) {
            let mut changes = Changes::default();
            if self.drop_if_over_limit(&id, &mut changes) {
                flushed.push((id, changes));
            }
        }
        flushed.extend(self.inner.flush(flush, now, room));
        flushed
    }

    fn forgotten_objects(&self) -> Vec<Rc<str>> {
        self.dropped.iter().filter(|id| self.limits.excess(id).is_none()).cloned().collect()
    }

    fn source_objects(&self, key: &[u8]) -> SourceObjects<'_> {
        self.inner.source_objects(key)
    }

    fn keys_of(&self, name: &ObjectName) -> Vec<Key> {
        self.inner.keys_of(name)
    }

    fn conflicts(&self) -> Vec<Key> {
        self.inner.conflicts()
    }
}
