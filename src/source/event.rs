//! What is heard of one input, in order.

use std::any::Any;
use std::cell::LazyCell;

use bytes::Bytes;

use super::failure::Failure;
use super::version::Version;
use crate::keyspace::object_id;

pub enum Event {
    /// A list is about to be asked for, so it will be newer than all that has happened so far.
    Listing,
    /// A list has begun, as of this resource version. It may fail, and then another begins.
    Init(u64),
    /// The list shows this object.
    InitApply(Item),
    /// The list is complete: an object that it did not show does not exist.
    InitDone,
    /// The watch is open, and changes arrive as they happen.
    Following,
    /// The object is new or has changed.
    Apply(Item),
    /// The object is gone, or has left the selection.
    Delete(Item),
    /// Every change up to this resource version has been told.
    Bookmark(u64),
    /// The watch has ended in good order, and another is about to be opened.
    Paused,
    /// Changes are not arriving, for this reason. Nothing can be concluded about any object.
    Failed(Failure),
    /// The cluster does not serve the resource, which may be installed later.
    NotServed,
    /// The resource turns out to have no namespaces, so another input has all its objects.
    Idle,
}

pub struct Item {
    pub namespace: String,
    pub name: String,
    /// In Unix seconds.
    pub created: i64,
    pub version: Version,
    pub object: LazyObject,
}

/// An object, or why it cannot be decoded. That is left until it is used, so one that waits for the engine is
/// a few bytes and not a hundred allocations, and one that is deleted is never decoded.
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

/// A slim type, a [`Json`], or what a converter has made of that.
pub type Object = Box<dyn Any + Send>;

/// An object that has not been read yet.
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
