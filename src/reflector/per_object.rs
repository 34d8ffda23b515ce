//! Implements the indexes of reflectors that convert each object independently of the others.

use std::any::Any;
use std::rc::Rc;

use super::index::{Changes, Index, NewIndex, NoKey, ObjectName, SourceObject, SourceObjects};
use super::produced_keys::{Entry, ProducedKeys};
use super::size_limits::Cost;
use crate::keyspace::{Key, Layout, split_id};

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
        Keys::ByContents => Box::new(ByContents { convert: convert.clone(), keys: ProducedKeys::default() }),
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

struct ByContents {
    convert: Convert,
    keys: ProducedKeys,
}

impl Index for ByContents {
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        let Converted { entries, lost, no_key, .. } = (self.convert)(object)?;
        self.keys.set(source_object, entries, changes);
        changes.lost = lost.into_iter().map(Into::into).collect();
        changes.no_key = no_key;
        Ok(())
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        self.keys.delete(name, changes);
    }

    fn source_objects(&self, key: &[u8]) -> SourceObjects<'_> {
        self.keys.source_objects(key)
    }

    fn conflicts(&self) -> Vec<Key> {
        self.keys.conflicts()
    }
}
