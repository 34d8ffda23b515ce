//! Implements the indexes of reflectors that convert each object independently of the others.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::index::{Changes, Index, NewIndex, NoKey, ObjectName, SourceObject, SourceObjects};
use super::produced_values::ProducedValues;
use super::size_limits::Cost;
use crate::keyspace::{Key, Layout, Value, split_id};

/// An entry is a key, relative to the reflector's prefix, and its value.
pub type Entry = (String, Value);

#[derive(Clone, Debug, Default)]
pub struct Converted {
    pub entries: Vec<Entry>,
    /// Each message names a part of the object that the schema cannot express.
    pub lost: Vec<&'static str>,
    pub no_key: Option<NoKey>,
    /// Only a custom reflector fills this in.
    pub size: Cost,
}

/// States whether an object's name or its contents determine its keys.
#[derive(Clone, Copy)]
pub enum Keys {
    ByName(Layout),
    ByContents,
}

impl From<Layout> for Keys {
    fn from(layout: Layout) -> Self {
        match layout {
            Layout::Plain | Layout::Contiv => Self::ByName(layout),
            Layout::ByNode | Layout::Sfc | Layout::Free => Self::ByContents,
        }
    }
}

type Convert = Rc<dyn Fn(&dyn Any) -> Result<Converted, String>>;

/// Returns a function that makes an empty index.
pub fn per_object(keys: Keys, convert: impl Fn(&dyn Any) -> Result<Converted, String> + 'static) -> NewIndex {
    let convert: Convert = Rc::new(convert);
    Box::new(move || match keys {
        Keys::ByName(layout) => Box::new(ByName { layout, convert: convert.clone() }),
        Keys::ByContents => Box::new(ByContents {
            convert: convert.clone(),
            keys_of: HashMap::default(),
            values_of: HashMap::default(),
            conflicts: BTreeSet::new(),
        }),
    })
}

/// This index keeps no state, because an object's name alone determines its key.
struct ByName {
    layout: Layout,
    convert: Convert,
}

impl Index for ByName {
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        let Converted { mut entries, lost, no_key, .. } = (self.convert)(object)?;
        match entries.pop() {
            Some((key, value)) => changes.values.push((key.as_bytes().into(), Some(value))),
            None => self.delete(&source_object.name, changes),
        }
        changes.lost = lost.into_iter().map(Into::into).collect();
        changes.no_key = no_key;
        Ok(())
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        let (namespace, name) = split_id(&name.id);
        changes.values.extend(self.layout.key(namespace, name).map(|key| (key.as_bytes().into(), None)));
    }
}

/// This index remembers each object's keys, because they can change when the object changes, and because two objects
/// can produce the same key.
struct ByContents {
    convert: Convert,
    /// This maps each object to its creation time and its sorted keys.
    keys_of: HashMap<ObjectName, (i64, SmallVec<[Key; 1]>)>,
    values_of: HashMap<Key, ProducedValues>,
    conflicts: BTreeSet<Key>,
}

impl ByContents {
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

impl Index for ByContents {
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        let Converted { entries, lost, no_key, .. } = (self.convert)(object)?;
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
        changes.lost = lost.into_iter().map(Into::into).collect();
        changes.no_key = no_key;
        Ok(())
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        let Some((created, keys)) = self.keys_of.remove(name) else { return };
        let source_object = SourceObject { created, name: name.clone() };
        for key in keys {
            self.release(key, &source_object, changes);
        }
    }

    fn source_objects(&self, key: &[u8]) -> SourceObjects<'_> {
        Box::new(
            self.values_of.get(key).into_iter().flat_map(ProducedValues::iter).map(|(source_object, _)| source_object),
        )
    }

    fn conflicts(&self) -> Vec<Key> {
        self.conflicts.iter().cloned().collect()
    }
}
