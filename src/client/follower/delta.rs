//! Collects the changes that the reader has not received yet. Each key appears at most once, so the backlog never
//! outgrows the state.

use std::collections::BTreeSet;

use foldhash::HashMap;

/// An edit is a key with its new value, which is `None` for a delete.
pub type Edit = (Vec<u8>, Option<Vec<u8>>);

#[derive(Debug, Default)]
pub struct Delta {
    puts: HashMap<Vec<u8>, Put>,
    deletes: BTreeSet<Vec<u8>>,
}

#[derive(Debug)]
struct Put {
    value: Vec<u8>,
    revision: i64,
    /// The receiver of the delta does not have the key yet, so a later delete simply cancels the put.
    is_new: bool,
}

impl Delta {
    pub fn put(&mut self, key: Vec<u8>, value: Vec<u8>, revision: i64, is_new: bool) {
        let is_new = match self.puts.get(&key) {
            Some(earlier) => earlier.is_new,
            None => !self.deletes.remove(&key) && is_new,
        };
        self.puts.insert(key, Put { value, revision, is_new });
    }

    pub fn delete(&mut self, key: Vec<u8>) {
        if !self.puts.remove(&key).is_some_and(|put| put.is_new) {
            self.deletes.insert(key);
        }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.puts.contains_key(key) || self.deletes.contains(key)
    }

    pub fn is_empty(&self) -> bool {
        self.puts.is_empty() && self.deletes.is_empty()
    }

    pub fn append(&mut self, later: Self) {
        if self.is_empty() {
            *self = later;
            return;
        }
        later.deletes.into_iter().for_each(|key| self.delete(key));
        later.puts.into_iter().for_each(|(key, put)| self.put(key, put.value, put.revision, put.is_new));
    }

    /// Returns each key with its new value and that value's revision, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], Option<(&[u8], i64)>)> {
        let puts = self.puts.iter().map(|(key, put)| (&key[..], Some((&put.value[..], put.revision))));
        self.deletes.iter().map(|key| (&key[..], None)).chain(puts)
    }

    /// Returns the deletes first, and then the puts in revision order, because a new object may have taken over the
    /// address of an old object.
    pub fn into_edits(self) -> impl Iterator<Item = Edit> {
        let mut puts: Vec<_> = self.puts.into_iter().map(|(key, put)| (put.revision, key, put.value)).collect();
        puts.sort_unstable();
        let deletes = self.deletes.into_iter().map(|key| (key, None));
        deletes.chain(puts.into_iter().map(|(_, key, value)| (key, Some(value))))
    }
}
