//! Holds a view's decoded values of one type, and turns edits of keys into changes of objects.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use imbl::OrdMap;

use super::batch::{Batch, Change, Undecodable};
use super::follower::Edit;
use crate::etcd::KeyRange;

#[derive(Debug)]
pub struct ValueTable<T> {
    pub values: BTreeMap<String, Arc<T>>,
    pub key_ranges: Vec<KeyRange>,
    /// Removing this many bytes from the start of a key leaves the value's name.
    pub prefix_len: usize,
    decode: Decode<T>,
    /// This second index of the values exists from the first snapshot on.
    shared: OnceLock<SharedValues<T>>,
}

/// A clone of this map shares all its entries.
pub type SharedValues<T> = OrdMap<Arc<str>, Arc<T>>;
/// This is a table's `SharedValues`, a `Firewall` or `Addresses`.
pub type TableSnapshot = Box<dyn Any + Send + Sync>;

/// This function decodes a value, given its name and its bytes.
pub type Decode<T> = fn(&str, Vec<u8>) -> Result<T, String>;

pub trait AnyTable: Any + Debug + Send + Sync {
    /// Removes this table's edits from `edits`, applies them, and adds the changes to the batch.
    fn apply(&mut self, edits: &mut Vec<Edit>, batch: &mut Batch);

    fn snapshot(&self) -> TableSnapshot;
}

impl<T> ValueTable<T> {
    pub fn new(key_range: KeyRange, prefix_len: usize, decode: Decode<T>) -> Self {
        Self { values: BTreeMap::new(), key_ranges: vec![key_range], prefix_len, decode, shared: OnceLock::new() }
    }
}

impl<T: Debug + PartialEq + Send + Sync + 'static> AnyTable for ValueTable<T> {
    fn apply(&mut self, edits: &mut Vec<Edit>, batch: &mut Batch) {
        let mut changes = Vec::new();
        for (whole_key, value) in
            edits.extract_if(.., |(key, _)| self.key_ranges.iter().any(|key_range| key_range.contains(key)))
        {
            let key = String::from_utf8_lossy(&whole_key[self.prefix_len..]).into_owned();
            let new = match value.map(|value| (self.decode)(&key, value)).transpose() {
                Ok(new) => new.map(Arc::new),
                Err(reason) => {
                    batch.undecodable.push(Undecodable { key: String::from_utf8_lossy(&whole_key).into(), reason });
                    continue;
                }
            };
            // A repair or a change of encoding rewrites a value without changing the object.
            if self.values.get(&key) != new.as_ref() {
                let old = match &new {
                    Some(new) => self.values.insert(key.clone(), new.clone()),
                    None => self.values.remove(&key),
                };
                changes.push(Change { key, old, new });
            }
        }
        if let Some(shared) = self.shared.get_mut() {
            for Change { key, new, .. } in &changes {
                match new {
                    Some(new) => shared.insert(key.as_str().into(), new.clone()),
                    None => shared.remove(key.as_str()),
                };
            }
        }
        if !changes.is_empty() {
            batch.changes.push(Box::new(changes));
        }
    }

    fn snapshot(&self) -> TableSnapshot {
        let index = || self.values.iter().map(|(key, value)| (key.as_str(), value.clone())).collect();
        Box::new(self.shared.get_or_init(index).clone())
    }
}
