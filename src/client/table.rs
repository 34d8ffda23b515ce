//! The decoded values of one type in a view.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use super::batch::{Batch, Change, Undecodable};
use super::follower::Edit;
use crate::etcd::KeyRange;

#[derive(Debug)]
pub struct Table<T> {
    pub values: BTreeMap<String, Arc<T>>,
    pub key_ranges: Vec<KeyRange>,
    /// How much of a key is not the value's name.
    pub hidden: usize,
    decode: Decode<T>,
}

/// From a name and a value.
pub type Decode<T> = fn(&str, Vec<u8>) -> Result<T, String>;

pub trait AnyTable: Any + Debug + Send + Sync {
    /// Takes the edits that are its own.
    fn apply(&mut self, edits: &mut Vec<Edit>, batch: &mut Batch);
}

impl<T> Table<T> {
    pub fn new(hidden: usize, decode: Decode<T>) -> Self {
        Self { values: BTreeMap::new(), key_ranges: Vec::new(), hidden, decode }
    }
}

impl<T: Debug + PartialEq + Send + Sync + 'static> AnyTable for Table<T> {
    fn apply(&mut self, edits: &mut Vec<Edit>, batch: &mut Batch) {
        let mut changes = Vec::new();
        for (whole_key, value) in
            edits.extract_if(.., |(key, _)| self.key_ranges.iter().any(|key_range| key_range.contains(key)))
        {
            let key = String::from_utf8_lossy(&whole_key[self.hidden..]).into_owned();
            let new = match value.map(|value| (self.decode)(&key, value)).transpose() {
                Ok(new) => new.map(Arc::new),
                Err(reason) => {
                    batch.undecodable.push(Undecodable { key: String::from_utf8_lossy(&whole_key).into(), reason });
                    continue;
                }
            };
            // A repair or a change of encoding rewrites a value and changes no object.
            if self.values.get(&key) != new.as_ref() {
                let old = match &new {
                    Some(new) => self.values.insert(key.clone(), new.clone()),
                    None => self.values.remove(&key),
                };
                changes.push(Change { key, old, new });
            }
        }
        if !changes.is_empty() {
            batch.changes.push(Box::new(changes));
        }
    }
}
