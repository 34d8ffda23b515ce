//! What each object would have one key hold. Any number may give it, and a change costs little.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::index::SourceObject;
use crate::keyspace::Value;

#[derive(Default)]
pub enum Offers {
    #[default]
    None,
    /// Nearly every key is like this, so it takes no more memory than it must.
    One(SourceObject, Value),
    Many(Box<Many>),
}

#[derive(Default)]
pub struct Many {
    by_source_object: BTreeMap<SourceObject, Value>,
    /// How many offer each value.
    counts: HashMap<Value, usize>,
}

impl Offers {
    pub fn insert(&mut self, source_object: &SourceObject, value: Value) {
        match self {
            Self::None => *self = Self::One(source_object.clone(), value),
            // An equal value keeps the bytes that the ledger already holds.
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

    /// The winner comes first.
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
