//! Tracks the value that each source object produces for one key.
//!
//! Any number of objects may produce the same key, and adding or removing one of them stays cheap.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::index::SourceObject;
use crate::keyspace::Value;

#[derive(Default)]
pub enum ProducedValues {
    #[default]
    None,
    /// Nearly every key has exactly one source object, so this case allocates nothing.
    One(SourceObject, Value),
    Many(Box<Many>),
}

#[derive(Default)]
pub struct Many {
    by_source_object: BTreeMap<SourceObject, Value>,
    /// This counts the objects that produce each value.
    counts: HashMap<Value, usize>,
}

impl ProducedValues {
    pub fn insert(&mut self, source_object: &SourceObject, value: Value) {
        match self {
            Self::None => *self = Self::One(source_object.clone(), value),
            // An equal value is dropped, so that the index and the ledger go on sharing one copy of the bytes.
            Self::One(only, old) if only == source_object && *old == value => {}
            Self::One(only, old) if only == source_object => *old = value,
            Self::One(other, other_value) => {
                let mut many = Box::<Many>::default();
                many.insert(other, other_value.clone());
                many.insert(source_object, value);
                *self = Self::Many(many);
            }
            Self::Many(many) => many.insert(source_object, value),
        }
    }

    pub fn remove(&mut self, source_object: &SourceObject) {
        match self {
            Self::One(only, _) if only == source_object => *self = Self::None,
            Self::Many(many) => many.remove(source_object),
            Self::None | Self::One(..) => {}
        }
    }

    /// Returns each source object with its value. The object that wins the key comes first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&SourceObject, &Value)> {
        let (one, many) = match self {
            Self::None => (None, None),
            Self::One(source_object, value) => (Some((source_object, value)), None),
            Self::Many(many) => (None, Some(&many.by_source_object)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    pub fn disagree(&self) -> bool {
        matches!(self, Self::Many(many) if many.counts.len() > 1)
    }
}

impl Many {
    fn insert(&mut self, source_object: &SourceObject, value: Value) {
        let counted = self.counts.entry(value);
        let shared = counted.key().clone();
        *counted.or_default() += 1;
        self.remove(source_object);
        self.by_source_object.insert(source_object.clone(), shared);
    }

    fn remove(&mut self, source_object: &SourceObject) {
        let Some(value) = self.by_source_object.remove(source_object) else { return };
        match self.counts.get_mut(&value) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.counts.remove(&value),
        }
    }
}
