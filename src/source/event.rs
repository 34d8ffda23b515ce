//! Defines the events that the engine receives, in order, about one input.

use std::any::Any;
use std::cell::LazyCell;

use bytes::Bytes;

use super::failure::Failure;
use super::version::Version;
use crate::keyspace::object_id;

pub enum Event {
    /// A list is about to be requested, so it will be newer than everything that has happened so far.
    Listing,
    /// A list has begun at this resource version. If it fails, another list begins.
    Init(u64),
    /// The list contains this object.
    InitApply(Item),
    /// The list is complete, so an object that it did not contain does not exist.
    InitDone,
    /// The watch is open, and changes arrive as they happen.
    Following,
    /// The object is new or has changed.
    Apply(Item),
    /// The object is gone, or has left the selection.
    Delete(Item),
    /// Every change up to this resource version has been delivered.
    Bookmark(u64),
    /// The watch has ended normally, and another watch is about to be opened.
    Paused,
    /// Changes are not arriving, for this reason. Nothing can be concluded about any object.
    Failed(Failure),
    /// The cluster does not serve the resource, which may be installed later.
    NotServed,
    /// The resource turns out to be cluster-scoped, so another input has all its objects.
    Idle,
}

pub struct Item {
    pub namespace: String,
    pub name: String,
    /// The creation time is in Unix seconds.
    pub created: i64,
    pub version: Version,
    pub object: LazyObject,
}

/// Holds an object, or the reason why it cannot be decoded. Decoding waits until the object is used, so an object that
/// is queued for the engine takes a few bytes instead of a hundred allocations, and a deleted object is never decoded.
pub struct LazyObject(LazyCell<Decoded, Box<dyn FnOnce() -> Decoded + Send>>);

type Decoded = Result<Object, String>;

impl LazyObject {
    pub fn new(decode: impl FnOnce() -> Decoded + Send + 'static) -> Self {
        Self(LazyCell::new(Box::new(decode)))
    }

    pub fn get(&self) -> Result<&dyn Any, &str> {
        self.0.as_ref().map(|object| &**object as _).map_err(String::as_str)
    }
}

impl From<Decoded> for LazyObject {
    fn from(decoded: Decoded) -> Self {
        Self::new(|| decoded)
    }
}

/// An object is a slim type, a [`Json`], or what a converter has made from a [`Json`].
pub type Object = Box<dyn Any + Send>;

/// Holds the JSON of an object that has not been parsed yet.
pub struct Json {
    pub bytes: Bytes,
    pub api_version: String,
    pub kind: String,
}

impl Item {
    pub fn id(&self) -> String {
        object_id(&self.namespace, &self.name)
    }
}
