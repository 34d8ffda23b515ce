//! Counts which key ranges are named by the values that the reader has.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::mirror::Mirror;
use crate::client::scope::Scope;
use crate::etcd::KeyRange;

#[derive(Default)]
pub struct LinkCounts {
    named_by: HashMap<Vec<u8>, Vec<KeyRange>>,
    counts: BTreeMap<KeyRange, usize>,
    /// The key ranges whose count has changed, until the mirror agrees.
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

    /// The key ranges that are named and have not been read.
    pub fn missing(&self, mirror: &Mirror) -> Vec<KeyRange> {
        let is_missing = |key_range: &&KeyRange| {
            self.counts.contains_key(key_range) && !mirror.contains(key_range.start().as_bytes())
        };
        self.touched.iter().filter(is_missing).cloned().collect()
    }

    /// A key range that nothing names any more. Call it only when none is missing.
    pub fn pop_unused(&mut self) -> Option<KeyRange> {
        std::iter::from_fn(|| self.touched.pop_first()).find(|key_range| !self.counts.contains_key(key_range))
    }
}
