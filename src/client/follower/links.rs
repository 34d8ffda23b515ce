//! Counts which spans are named by the values that the reader has.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::mirror::Mirror;
use crate::client::scope::Scope;
use crate::etcd::Span;

#[derive(Default)]
pub struct LinkCounts {
    named_by: HashMap<Vec<u8>, Vec<Span>>,
    counts: BTreeMap<Span, usize>,
    /// The spans whose count has changed, until the mirror agrees.
    touched: BTreeSet<Span>,
}

impl LinkCounts {
    pub fn note(&mut self, scopes: &[Scope], key: &[u8], value: Option<&[u8]>) {
        let Some(links) = scopes.iter().find_map(|scope| scope.links.as_ref().filter(|_| scope.contains(key))) else {
            return;
        };
        let new = value.map(|value| (links.find)(&links.prefix, key, value)).unwrap_or_default();
        for span in &new {
            *self.counts.entry(span.clone()).or_default() += 1;
            self.touched.insert(span.clone());
        }
        let old = if new.is_empty() { self.named_by.remove(key) } else { self.named_by.insert(key.to_vec(), new) };
        for span in old.into_iter().flatten() {
            if let Some(count) = self.counts.remove(&span).filter(|count| *count > 1) {
                self.counts.insert(span.clone(), count - 1);
            }
            self.touched.insert(span);
        }
    }

    /// The spans that are named and have not been read.
    pub fn missing(&self, mirror: &Mirror) -> Vec<Span> {
        let is_missing = |span: &&Span| self.counts.contains_key(span) && !mirror.contains(span.start().as_bytes());
        self.touched.iter().filter(is_missing).cloned().collect()
    }

    /// A span that nothing names any more. Call it only when none is missing.
    pub fn pop_unused(&mut self) -> Option<Span> {
        std::iter::from_fn(|| self.touched.pop_first()).find(|span| !self.counts.contains_key(span))
    }
}
