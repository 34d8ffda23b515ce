//! Counts how many of the reader's values name each linked key range, so that the follower knows which ranges to read
//! and which to drop.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::client::scope::Scope;
use crate::etcd::KeyRange;

#[derive(Default)]
pub struct LinkCounts {
    named_by: HashMap<Vec<u8>, Vec<KeyRange>>,
    counts: BTreeMap<KeyRange, usize>,
    /// The counts of these key ranges have changed, and the mirror may not reflect that yet.
    touched: BTreeSet<KeyRange>,
}

impl LinkCounts {
    pub fn note(&mut self, scopes: &[Scope], key: &[u8], value: Option<&[u8]>) {
        let Some(links) = scopes.iter().find_map(|scope| scope.links.as_ref().filter(|_| scope.contains(key))) else {
            return;
        };
        let new = value.map(|value| (links.find)(&links.prefix, key, value)).unwrap_or_default();
        for key_range in &new {
            *self.counts.entry(key_range.clone()).or_default() += 1;
            self.touched.insert(key_range.clone());
        }
        let old = if new.is_empty() { self.named_by.remove(key) } else { self.named_by.insert(key.to_vec(), new) };
        for key_range in old.into_iter().flatten() {
            if let Some(count) = self.counts.remove(&key_range).filter(|count| *count > 1) {
                self.counts.insert(key_range.clone(), count - 1);
            }
            self.touched.insert(key_range);
        }
    }

    /// Returns the key ranges that a value names and that have not been read yet.
    pub fn missing(&self, read: &BTreeSet<KeyRange>) -> Vec<KeyRange> {
        let is_missing = |key_range: &&KeyRange| self.counts.contains_key(key_range) && !read.contains(key_range);
        self.touched.iter().filter(is_missing).cloned().collect()
    }

    /// Returns the next key range that no value names any more. Call this method only when `missing` is empty, because
    /// it also forgets which other ranges were touched.
    pub fn pop_unused(&mut self) -> Option<KeyRange> {
        std::iter::from_fn(|| self.touched.pop_first()).find(|key_range| !self.counts.contains_key(key_range))
    }
}
