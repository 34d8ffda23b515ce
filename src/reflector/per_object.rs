//! The indexes of reflectors that convert each object on its own.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::definition::NewIndex;
use super::index::{Changes, Index, NoKey, ObjectName, SourceObject, SourceObjects};
use super::offers::Offers;
use crate::keyspace::{Key, Layout, Value, split_id};

/// A key, relative to the reflector's prefix, and its value.
pub type Entry = (String, Value);

#[derive(Clone, Debug, Default)]
pub struct Converted {
    pub entries: Vec<Entry>,
    /// What the schema could not say.
    pub lost: Vec<&'static str>,
    pub no_key: Option<NoKey>,
}

/// What decides an object's keys.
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

/// Gives a function that makes an empty index.
pub fn per_object(keys: Keys, convert: impl Fn(&dyn Any) -> Result<Converted, String> + 'static) -> NewIndex {
    let convert: Convert = Rc::new(convert);
    Box::new(move || match keys {
        Keys::ByName(layout) => Box::new(ByName { layout, convert: convert.clone() }),
        Keys::ByContents => Box::new(ByContents {
            convert: convert.clone(),
            keys_of: HashMap::default(),
            offers: HashMap::default(),
            conflicts: BTreeSet::new(),
        }),
    })
}

/// An object's name alone decides its key, so nothing need be remembered.
struct ByName {
    layout: Layout,
    convert: Convert,
}

impl Index for ByName {
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        let Converted { mut entries, lost, no_key } = (self.convert)(object)?;
        match entries.pop() {
            Some((key, value)) => changes.values.push((key.as_bytes().into(), Some(value))),
            None => self.delete(&source_object.name, changes),
        }
        (changes.lost, changes.no_key) = (lost, no_key);
        Ok(())
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        let (namespace, name) = split_id(&name.id);
        changes.values.extend(self.layout.key(namespace, name).map(|key| (key.as_bytes().into(), None)));
    }
}

/// An object's keys can change with it, and two objects can give the same one.
struct ByContents {
    convert: Convert,
    /// When each object was created, and its keys in order.
    keys_of: HashMap<ObjectName, (i64, SmallVec<[Key; 1]>)>,
    offers: HashMap<Key, Offers>,
    conflicts: BTreeSet<Key>,
}

impl ByContents {
    fn edit_offers(&mut self, key: &Key, changes: &mut Changes, edit: impl FnOnce(&mut Offers)) {
        let offers = self.offers.entry(key.clone()).or_default();
        edit(offers);
        let winning = offers.iter().next().map(|(_, value)| value.clone());
        if offers.disagree() {
            self.conflicts.insert(key.clone());
        } else if !self.conflicts.is_empty() {
            self.conflicts.remove(key);
        }
        if winning.is_none() {
            self.offers.remove(key);
        }
        changes.values.push((key.clone(), winning));
    }

    fn release(&mut self, key: Key, source_object: &SourceObject, changes: &mut Changes) {
        self.edit_offers(&key, changes, |offers| offers.remove(source_object));
        changes.released.push(key);
    }
}

impl Index for ByContents {
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        let Converted { entries, lost, no_key } = (self.convert)(object)?;
        let (created, old_keys) =
            self.keys_of.remove(&source_object.name).unwrap_or((source_object.created, SmallVec::new()));
        // It may have been deleted and created again.
        let former = SourceObject { created, name: source_object.name.clone() };
        let mut keys: SmallVec<[Key; 1]> = SmallVec::new();
        for (key, value) in entries {
            let known = self.offers.get_key_value(key.as_bytes()).map(|(key, _)| key.clone());
            let key = known.unwrap_or_else(|| key.as_bytes().into());
            self.edit_offers(&key, changes, |offers| {
                if former.created != source_object.created {
                    offers.remove(&former);
                }
                offers.insert(source_object, value);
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
        (changes.lost, changes.no_key) = (lost, no_key);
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
        Box::new(self.offers.get(key).into_iter().flat_map(Offers::iter).map(|(source_object, _)| source_object))
    }

    fn conflicts(&self) -> Vec<Key> {
        self.conflicts.iter().cloned().collect()
    }
}
