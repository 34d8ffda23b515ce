//! Tracks which keys etcd holds in the followed key ranges, and collects the changes for the reader.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::delta::Delta;
use super::links::LinkCounts;
use super::markers::{Markers, Writer};
use super::revisions::Revisions;
use crate::client::scope::Scope;
use crate::etcd::{KeyRange, Record, Route};

#[derive(Default)]
pub struct Mirror {
    pub scopes: Vec<Scope>,
    pub writers: Vec<Writer>,
    /// The markers and the keys are those of this revision. It is 0 until the first read has ended, and until
    /// then the keys may be some pages of a read that failed.
    pub revision: i64,
    /// The last changes came by this route.
    pub route: Route,
    /// The fastest poll so far took this long, which shows how far away etcd is.
    pub fastest_poll: Option<Duration>,
    pub markers: Markers,
    /// These are the scopes' key ranges, and the linked ones that have been read.
    pub key_ranges: BTreeSet<KeyRange>,
    pub delta: Delta,
    /// These nodes have yet to be checked. Each has the key ranges that are its own.
    pub unchecked_nodes: BTreeMap<String, Vec<KeyRange>>,
    keys: Revisions,
    /// The reader still has these keys, and etcd does not.
    held_deletes: BTreeSet<Vec<u8>>,
    links: LinkCounts,
}

impl Mirror {
    pub fn new(scopes: Vec<Scope>) -> Self {
        let mut unchecked_nodes = BTreeMap::<_, Vec<_>>::new();
        for scope in &scopes {
            if let Some(node) = &scope.node {
                unchecked_nodes.entry(node.clone()).or_default().push(scope.key_range.clone());
            }
        }
        let scopes = Scope::merge(scopes);
        let key_ranges = scopes.iter().map(|scope| scope.key_range.clone()).collect();
        let linked = scopes.iter().filter_map(|scope| Some(scope.links.as_ref()?.prefix.as_str()));
        let keys = Revisions::new(scopes.iter().map(|scope| scope.key_range.start()).chain(linked));
        Self { writers: Writer::all(&scopes), scopes, key_ranges, keys, unchecked_nodes, ..Self::default() }
    }

    /// Reads key ranges from records in memory, and then the linked ranges that are missing.
    pub fn read_from(&mut self, records: &BTreeMap<Vec<u8>, Record>, mut key_ranges: Vec<KeyRange>) {
        key_ranges.extend(self.missing_links());
        while !key_ranges.is_empty() {
            for key_range in key_ranges {
                records.range(key_range.bounds()).for_each(|(_, record)| self.apply(record.clone()));
                self.key_ranges.insert(key_range);
            }
            key_ranges = self.missing_links();
        }
        self.drop_unused_links();
    }

    pub fn apply(&mut self, record: Record) {
        let Record { key, value, revision, .. } = record;
        if let Some(value) = value {
            let is_new = self.keys.insert(&key, revision) && !self.held_deletes.remove(&key);
            self.links.note(&self.scopes, &key, Some(&value));
            self.delta.put(key, value, revision, is_new);
        } else if self.keys.remove(&key) {
            self.held_deletes.insert(key);
        }
    }

    pub fn is_object(&self, key: &[u8]) -> bool {
        self.scopes.iter().any(|scope| scope.contains(key))
    }

    /// If `changes` end in the middle of a change, this returns the last revision among them that may be shown.
    pub fn revision_before_unfinished_change(&self, changes: &[Record]) -> Option<i64> {
        let mut changed_markers = Vec::from_iter(changes.iter().filter(|record| !self.is_object(&record.key)).cloned());
        if changed_markers.is_empty() {
            return None;
        }
        changed_markers.sort_by_key(|record| record.revision);
        let mut markers = self.markers.clone();
        let mut last_consistent = None;
        for transaction in changed_markers.chunk_by(|one, other| one.revision == other.revision) {
            if markers.are_consistent(&self.writers) {
                last_consistent = Some(transaction[0].revision - 1);
            }
            markers.apply(transaction.to_vec());
        }
        last_consistent.filter(|revision| *revision > self.revision && !markers.are_consistent(&self.writers))
    }

    /// Takes every key for deleted, until a put brings it back.
    pub fn clear(&mut self) {
        self.held_deletes.extend(self.keys.remove_all());
    }

    /// Passes on the deletes in the scopes whose writers all have complete keys.
    pub fn release_deletes(&mut self) {
        let incomplete = self.writers.iter().filter(|writer| !self.markers.is_complete(writer));
        let incomplete: Vec<_> = incomplete.flat_map(|writer| &writer.scopes).collect();
        for key in self.held_deletes.extract_if(.., |key| !incomplete.iter().any(|scope| scope.contains(key))) {
            self.links.note(&self.scopes, &key, None);
            self.delta.delete(key);
        }
    }

    pub fn missing_links(&self) -> Vec<KeyRange> {
        self.links.missing(&self.key_ranges)
    }

    /// Drops the linked key ranges that no value names, with their keys. Returns whether there were any.
    pub fn drop_unused_links(&mut self) -> bool {
        let before = self.key_ranges.len();
        while let Some(key_range) = self.links.pop_unused() {
            let stored = self.keys.remove_range(&key_range).into_iter();
            for key in stored.chain(self.held_deletes.extract_if(key_range.bounds(), |_| true)) {
                self.links.note(&self.scopes, &key, None);
                self.delta.delete(key);
            }
            self.key_ranges.remove(&key_range);
        }
        self.key_ranges.len() < before
    }

    pub fn keys(&self) -> &Revisions {
        &self.keys
    }

    /// Returns whether a key range has lost its last key, and the reader does not know yet.
    pub fn has_emptied_key_range(&self) -> bool {
        let has_deletes = |key_range: &&KeyRange| self.held_deletes.range(key_range.bounds()).next().is_some();
        !self.held_deletes.is_empty()
            && self.key_ranges.iter().filter(has_deletes).any(|each| !self.keys.has_key_in(each))
    }
}
