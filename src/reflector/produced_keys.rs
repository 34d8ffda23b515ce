//! Remembers the keys that each object produces, because they can change when the object changes, and because two
//! objects can produce the same key.

use std::collections::BTreeSet;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::index::{Changes, ObjectName, SourceObject, SourceObjects};
use super::produced_values::ProducedValues;
use crate::keyspace::{Key, Value};

/// An entry is a key, relative to the reflector's prefix, and its value.
pub type Entry = (String, Value);

#[derive(Default)]
pub struct ProducedKeys {
    /// This maps each object to its creation time and its sorted keys.
    keys_of: HashMap<ObjectName, (i64, SmallVec<[Key; 1]>)>,
    values_of: HashMap<Key, ProducedValues>,
    conflicts: BTreeSet<Key>,
}

impl ProducedKeys {
    /// Replaces all the entries of an object.
    pub fn set(&mut self, source_object: &SourceObject, entries: Vec<Entry>, changes: &mut Changes) {
        let (created, old_keys) =
            self.keys_of.remove(&source_object.name).unwrap_or((source_object.created, SmallVec::new()));
        // The object may have been deleted and created again, so its old values are filed under its old creation time.
        let former = SourceObject { created, name: source_object.name.clone() };
        let mut keys: SmallVec<[Key; 1]> = SmallVec::new();
        for (key, value) in entries {
            let known = self.values_of.get_key_value(key.as_bytes()).map(|(key, _)| key.clone());
            let key = known.unwrap_or_else(|| key.as_bytes().into());
            self.edit_values(&key, changes, |values| {
                if former.created != source_object.created {
                    values.remove(&former);
                }
                values.insert(source_object, value);
            });
            if old_keys.binary_search(&key).is_err() {
                changes.acquired.push(key.clone());
            }
            keys.push(key);
        }
        keys.sort_unstable();
        for key in old_keys.into_iter().filter(|key| keys.binary_search(key).is_err()) {
            self.release(key, &former, changes);
        }
        if !keys.is_empty() {
            self.keys_of.insert(source_object.name.clone(), (source_object.created, keys));
        }
    }

    pub fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        let Some((created, keys)) = self.keys_of.remove(name) else { return };
        let source_object = SourceObject { created, name: name.clone() };
        for key in keys {
            self.release(key, &source_object, changes);
        }
    }

    pub fn source_objects(&self, key: &[u8]) -> SourceObjects<'_> {
        Box::new(
            self.values_of.get(key).into_iter().flat_map(ProducedValues::iter).map(|(source_object, _)| source_object),
        )
    }

    pub fn conflicts(&self) -> Vec<Key> {
        self.conflicts.iter().cloned().collect()
    }

    fn edit_values(&mut self, key: &Key, changes: &mut Changes, edit: impl FnOnce(&mut ProducedValues)) {
        let values = self.values_of.entry(key.clone()).or_default();
        edit(values);
        let winning = values.iter().next().map(|(_, value)| value.clone());
        if values.disagree() {
            self.conflicts.insert(key.clone());
        } else if !self.conflicts.is_empty() {
            self.conflicts.remove(key);
        }
        if winning.is_none() {
            self.values_of.remove(key);
        }
        changes.values.push((key.clone(), winning));
    }

    fn release(&mut self, key: Key, source_object: &SourceObject, changes: &mut Changes) {
        self.edit_values(&key, changes, |values| values.remove(source_object));
        changes.released.push(key);
    }
}
