//! What each object would have one key hold. Any number may give it, and a change costs little.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::index::Giver;
use crate::keyspace::Value;

#[derive(Default)]
pub enum Offers {
    #[default]
    None,
    /// Nearly every key is like this, so it takes no more memory than it must.
    One(Giver, Value),
    Many(Box<Many>),
}

#[derive(Default)]
pub struct Many {
    by_giver: BTreeMap<Giver, Value>,
    /// How many offer each value.
    counts: HashMap<Value, usize>,
}

impl Offers {
    pub fn insert(&mut self, giver: &Giver, value: Value) {
        match self {
            Self::None => *self = Self::One(giver.clone(), value),
            // An equal value keeps the bytes that the ledger already holds.
            Self::One(only, old) if only == giver && *old == value => {}
            Self::One(only, old) if only == giver => *old = value,
            Self::One(other, other_value) => {
                let mut many = Box::<Many>::default();
                many.insert(other, other_value.clone());
                many.insert(giver, value);
                *self = Self::Many(many);
            }
            Self::Many(many) => many.insert(giver, value),
        }
    }

    pub fn remove(&mut self, giver: &Giver) {
        match self {
            Self::One(only, _) if only == giver => *self = Self::None,
            Self::Many(many) => many.remove(giver),
            Self::None | Self::One(..) => {}
        }
    }

    /// The winner comes first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&Giver, &Value)> {
        let (one, many) = match self {
            Self::None => (None, None),
            Self::One(giver, value) => (Some((giver, value)), None),
            Self::Many(many) => (None, Some(&many.by_giver)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    pub fn disagree(&self) -> bool {
        matches!(self, Self::Many(many) if many.counts.len() > 1)
    }
}

impl Many {
    fn insert(&mut self, giver: &Giver, value: Value) {
        let counted = self.counts.entry(value);
        let shared = counted.key().clone();
        *counted.or_default() += 1;
        self.remove(giver);
        self.by_giver.insert(giver.clone(), shared);
    }

    fn remove(&mut self, giver: &Giver) {
        let Some(value) = self.by_giver.remove(giver) else { return };
        match self.counts.get_mut(&value) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.counts.remove(&value),
        }
    }
}
