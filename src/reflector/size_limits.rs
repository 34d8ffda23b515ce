//! Keeps the objects of each namespace, and of all namespaces together, within a limit on their size.
//!
//! The result depends only on the objects that exist, and never on the order in which they arrived. In a namespace that
//! is over its limit, the largest objects lose. If all namespaces together are over theirs, the largest objects of the
//! largest namespaces lose, so a namespace that is smaller than the others loses last.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::rc::Rc;

use crate::keyspace::split_id;
use crate::status::{Excess, Limit};

/// An object counts as this many bytes toward its namespace's limit, and toward the total limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub in_namespace: u32,
    pub in_total: u32,
}

type Losers = BTreeMap<Rc<str>, Excess>;

pub struct SizeLimits {
    namespace_limit: (Limit, usize),
    total_limit: (Limit, usize),
    /// The ids are `namespace/name`, so a namespace's objects are next to each other.
    sizes: BTreeMap<Rc<str>, Cost>,
    /// These are the sums of the two costs over all objects.
    sum_in_namespace: usize,
    sum_in_total: usize,
    changed_namespaces: BTreeSet<Box<str>>,
    over_namespace_limit: Losers,
    over_total_limit: Losers,
}

impl SizeLimits {
    /// Each limit comes with its number of bytes.
    pub fn new(namespace_limit: (Limit, usize), total_limit: (Limit, usize)) -> Self {
        Self {
            namespace_limit,
            total_limit,
            sizes: BTreeMap::new(),
            sum_in_namespace: 0,
            sum_in_total: 0,
            changed_namespaces: BTreeSet::new(),
            over_namespace_limit: Losers::new(),
            over_total_limit: Losers::new(),
        }
    }

    /// Records an object's size. `None` means that the object is gone.
    pub fn set(&mut self, id: &Rc<str>, size: Option<Cost>) {
        let old = match size {
            Some(size) => self.sizes.insert(id.clone(), size),
            None => self.sizes.remove(id),
        };
        if old != size {
            let [old, new] = [old, size].map(Option::unwrap_or_default);
            self.sum_in_namespace = self.sum_in_namespace + new.in_namespace as usize - old.in_namespace as usize;
            self.sum_in_total = self.sum_in_total + new.in_total as usize - old.in_total as usize;
            self.changed_namespaces.insert(split_id(id).0.into());
        }
    }

    /// Returns why the object lost at the last check, if it did.
    pub fn excess(&self, id: &str) -> Option<Excess> {
        self.over_namespace_limit.get(id).or(self.over_total_limit.get(id)).copied()
    }

    /// Applies the limits to the recorded sizes. Returns the objects for which [`Self::excess`] may have changed.
    pub fn check(&mut self) -> BTreeSet<Rc<str>> {
        let mut changed = BTreeSet::new();
        let namespaces = std::mem::take(&mut self.changed_namespaces);
        if namespaces.is_empty() {
            return changed;
        }
        if self.sum_in_namespace > self.namespace_limit.1 || !self.over_namespace_limit.is_empty() {
            namespaces.iter().for_each(|namespace| self.check_namespace(namespace, &mut changed));
        }
        let lost: usize = self.over_namespace_limit.keys().map(|id| self.sizes[id].in_total as usize).sum();
        let losers = if self.sum_in_total - lost > self.total_limit.1 { self.total_losers() } else { Losers::new() };
        let old = std::mem::replace(&mut self.over_total_limit, losers);
        note_differences(&old, &self.over_total_limit, &mut changed);
        changed
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.sizes.is_empty() && self.over_namespace_limit.is_empty() && self.over_total_limit.is_empty()
    }

    fn check_namespace(&mut self, namespace: &str, changed: &mut BTreeSet<Rc<str>>) {
        // The character '0' follows '/'. An object without a namespace is in no such range, and has only the total limit.
        let [start, end] = ['/', '0'].map(|last| Rc::<str>::from(format!("{namespace}{last}")));
        let ids = (Bound::Included(start), Bound::Excluded(end));
        let sizes = self.sizes.range::<Rc<str>, _>(ids.clone()).map(|(id, size)| (size.in_namespace as usize, id));
        let mut losers = Losers::new();
        if sizes.clone().map(|(size, _)| size).sum::<usize>() > self.namespace_limit.1 {
            let mut smallest_first: Vec<_> = sizes.collect();
            smallest_first.sort_unstable();
            losers = beyond(self.namespace_limit, smallest_first);
        }
        let old = self.over_namespace_limit.extract_if(ids, |_, _| true).collect();
        note_differences(&old, &losers, changed);
        self.over_namespace_limit.extend(losers);
    }

    fn total_losers(&self) -> Losers {
        let within = self.sizes.iter().filter(|(id, _)| !self.over_namespace_limit.contains_key(*id));
        let mut objects: Vec<_> = within.map(|(id, size)| (size.in_total as usize, id)).collect();
        let mut ranked = Vec::with_capacity(objects.len());
        for namespace in objects.chunk_by_mut(|(_, one), (_, other)| split_id(one).0 == split_id(other).0) {
            namespace.sort_unstable();
            let mut namespace_size = 0;
            for (size, id) in namespace {
                namespace_size += *size;
                ranked.push((namespace_size, *size, *id));
            }
        }
        ranked.sort_unstable();
        beyond(self.total_limit, ranked.into_iter().map(|(_, size, id)| (size, id)))
    }
}

/// Adds up the sizes in the order given, and returns the objects that come after the limit has been reached.
fn beyond<'a>((limit, bytes): (Limit, usize), objects: impl IntoIterator<Item = (usize, &'a Rc<str>)>) -> Losers {
    let mut losers = Losers::new();
    let mut sum = 0;
    for (size, id) in objects {
        sum += size;
        losers.extend(limit.check(sum, bytes).err().map(|excess| (id.clone(), excess)));
    }
    losers
}

fn note_differences(old: &Losers, new: &Losers, changed: &mut BTreeSet<Rc<str>>) {
    changed.extend(old.keys().chain(new.keys()).filter(|id| old.get(*id) != new.get(*id)).cloned());
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMESPACE: Limit = Limit { setting: "namespace", measure: "" };
    const TOTAL: Limit = Limit { setting: "total", measure: "" };

    fn losers(limits: &SizeLimits) -> Vec<(&str, &str)> {
        limits.sizes.keys().filter_map(|id| Some((&**id, limits.excess(id)?.limit.setting))).collect()
    }

    #[test]
    fn the_largest_objects_of_the_largest_namespaces_lose_in_any_order_of_arrival() {
        let mut objects = [("a/1", 4), ("a/2", 5), ("a/3", 3), ("a-b/1", 6), ("b/1", 1), ("b/2", 1), ("node", 11)];
        for seed in 0..50 {
            fastrand::Rng::with_seed(seed).shuffle(&mut objects);
            let mut limits = SizeLimits::new((NAMESPACE, 10), (TOTAL, 12));
            for (id, size) in objects {
                limits.set(&id.into(), Some(Cost { in_namespace: size, in_total: size }));
                limits.check();
            }
            assert_eq!(losers(&limits), [("a/1", "total"), ("a/2", "namespace"), ("node", "total")]);

            ["a/3", "a-b/1", "node"].into_iter().for_each(|id| limits.set(&id.into(), None));
            assert_eq!(Vec::from_iter(limits.check()), ["a/1", "a/2", "node"].map(Rc::from));
            assert_eq!(losers(&limits), []);
        }
    }
}
