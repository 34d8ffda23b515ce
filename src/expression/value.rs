//! Defines CEL's values. A clone shares its contents with the original, and the contents count against the budget for
//! as long as they live.

use std::ops::Deref;
use std::rc::Rc;

use super::budget::{Budget, Fault, Outcome, Reservation};
use super::time::Timestamp;

/// The allocator and the reference count add this many bytes to anything on the heap.
const OVERHEAD: usize = 96;
const ALLOCATION_STEPS: usize = 3;

#[derive(Clone)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    UInt(u64),
    Double(f64),
    /// The text is borrowed from the object or from the expression.
    Str(&'a str),
    String(Rc<Held<'a, String>>),
    Bytes(Rc<Held<'a, Vec<u8>>>),
    List(Rc<Held<'a, Vec<Value<'a>>>>),
    /// The entries are sorted by key.
    Map(Rc<Held<'a, Vec<(Value<'a>, Value<'a>)>>>),
    Optional(Option<Rc<Held<'a, Value<'a>>>>),
    Timestamp(Timestamp),
    /// The duration is in nanoseconds.
    Duration(i64),
    /// A type is represented by its name.
    Type(&'static str),
}

/// An expression can use these names of types as values.
pub const TYPE_NAMES: [&str; 13] = [
    "bool",
    "bytes",
    "double",
    "google.protobuf.Duration",
    "google.protobuf.Timestamp",
    "int",
    "list",
    "map",
    "null_type",
    "optional_type",
    "string",
    "type",
    "uint",
];

pub struct Held<'a, T> {
    contents: T,
    reservation: Reservation<'a>,
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.contents
    }
}

impl<'a, T> Held<'a, T> {
    /// Charges the budget for `bytes` before `make` allocates them.
    pub(super) fn new(budget: &'a Budget, bytes: usize, make: impl FnOnce() -> T) -> Outcome<Self> {
        budget.spend(ALLOCATION_STEPS)?;
        budget.scan(bytes)?;
        let reservation = budget.reserve(bytes.saturating_add(OVERHEAD))?;
        Ok(Self { contents: make(), reservation })
    }
}

/// These methods build a list or a map.
impl<'a, T> Held<'a, Vec<T>> {
    pub(super) fn empty(budget: &'a Budget) -> Outcome<Self> {
        Self::new(budget, 0, Vec::new)
    }

    pub(super) fn push(&mut self, item: T) -> Outcome<()> {
        self.reservation.budget.spend(1)?;
        self.reservation.grow(size_of::<T>())?;
        self.contents.push(item);
        Ok(())
    }
}

impl<'a> Held<'a, Vec<Value<'a>>> {
    pub(super) fn into_list(mut self) -> Value<'a> {
        self.contents.shrink_to_fit();
        Value::List(Rc::new(self))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum RepeatedKey {
    Fails,
    LastWins,
}

impl<'a> Held<'a, Vec<(Value<'a>, Value<'a>)>> {
    pub(super) fn into_map(mut self, repeated: RepeatedKey) -> Outcome<Value<'a>> {
        let budget = self.reservation.budget;
        let entries = &mut self.contents;
        for (key, _) in entries.iter() {
            if key.key().is_none() || matches!(key, Value::Double(_)) {
                return Err(Fault::new(format_args!("a {} cannot be a map's key", key.type_name())));
            }
            pay_for_search(budget, key, entries.len())?;
        }
        entries.reverse();
        entries.sort_by(|(one, _), (other, _)| one.key().cmp(&other.key()));
        let first_repeat = entries.windows(2).find(|pair| pair[0].0.key() == pair[1].0.key());
        match first_repeat.and_then(|pair| pair[0].0.key()) {
            Some(key) if repeated == RepeatedKey::Fails => {
                return Err(Fault::new(format_args!("a map has the key {key} twice")));
            }
            Some(_) => entries.dedup_by(|(one, _), (other, _)| one.key() == other.key()),
            None => {}
        }
        entries.shrink_to_fit();
        Ok(Value::Map(Rc::new(self)))
    }
}

/// Numbers of different types are the same key if they are equal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MapKey<'a> {
    Bool(bool),
    Number(i128),
    Text(&'a str),
}

impl std::fmt::Display for MapKey<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(out),
            Self::Number(value) => value.fmt(out),
            Self::Text(value) => value.fmt(out),
        }
    }
}

/// Holds the size that a value would have if none of its contents were shared.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub values: usize,
    /// This field counts the bytes in the value's strings and byte strings.
    pub bytes: usize,
}

impl<'a> Value<'a> {
    pub(super) fn joined(budget: &'a Budget, parts: &[&str]) -> Outcome<Self> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        Ok(Self::String(Rc::new(Held::new(budget, bytes, || parts.concat())?)))
    }

    pub(super) fn bytes(budget: &'a Budget, bytes: &[u8]) -> Outcome<Self> {
        Ok(Self::Bytes(Rc::new(Held::new(budget, bytes.len(), || bytes.to_vec())?)))
    }

    pub(super) fn optional(budget: &'a Budget, value: Option<Self>) -> Outcome<Self> {
        let held = value.map(|value| Held::new(budget, 0, || value)).transpose()?;
        Ok(Self::Optional(held.map(Rc::new)))
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Str(text) => Some(text),
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the text of a value that is stored as plain text: a string, the name of a type, or an optional that
    /// holds either.
    pub fn printed(&self) -> Option<&str> {
        match self {
            Self::Type(name) => Some(name),
            Self::Optional(Some(inner)) => inner.printed(),
            _ => self.text(),
        }
    }

    pub(super) fn key(&self) -> Option<MapKey<'_>> {
        match *self {
            Self::Bool(value) => Some(MapKey::Bool(value)),
            Self::Int(value) => Some(MapKey::Number(value.into())),
            Self::UInt(value) => Some(MapKey::Number(value.into())),
            Self::Double(value) => (value.fract() == 0.0).then_some(MapKey::Number(value as i128)),
            _ => self.text().map(MapKey::Text),
        }
    }

    /// Returns the item of a list or a map at `index`, if there is one.
    pub fn get(&self, index: &Value, budget: &Budget) -> Outcome<Option<&Self>> {
        Ok(match (self, index.key()) {
            (Self::Map(entries), Some(key)) => {
                pay_for_search(budget, index, entries.len())?;
                entries.binary_search_by(|(other, _)| other.key().cmp(&Some(key))).ok().map(|at| &entries[at].1)
            }
            (Self::List(items), Some(MapKey::Number(at))) => usize::try_from(at).ok().and_then(|at| items.get(at)),
            _ => None,
        })
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::UInt(_) => "uint",
            Self::Double(_) => "double",
            Self::Str(_) | Self::String(_) => "string",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "list",
            Self::Map(_) => "map",
            Self::Optional(_) => "optional",
            Self::Timestamp(_) => "google.protobuf.Timestamp",
            Self::Duration(_) => "google.protobuf.Duration",
            Self::Type(_) => "type",
        }
    }

    /// Adds the value's size to `size`. Shared contents can make the size vast, so measuring is charged to the budget
    /// too.
    pub fn measure(&self, size: &mut Size, budget: &Budget) -> Outcome<()> {
        budget.spend(1)?;
        size.values += 1;
        match self {
            Self::Bytes(bytes) => size.bytes += bytes.len(),
            Self::List(items) => items.iter().try_for_each(|item| item.measure(size, budget))?,
            Self::Map(entries) => {
                for (key, value) in entries.iter() {
                    key.measure(size, budget)?;
                    value.measure(size, budget)?;
                }
            }
            Self::Optional(Some(inner)) => inner.measure(size, budget)?,
            _ => size.bytes += self.text().map_or(0, str::len),
        }
        Ok(())
    }
}

fn pay_for_search(budget: &Budget, key: &Value, entries: usize) -> Outcome<()> {
    let comparisons = entries.max(1).ilog2() as usize;
    budget.scan(comparisons * (16 + key.text().map_or(0, str::len)))
}
