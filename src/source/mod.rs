//! Lists and watches one resource, for ever, and says what it sees. Built-in kinds arrive as
//! protobuf and are decoded into slim types; any other resource arrives as JSON.
//!
//! ```text
//! api.rs ──bytes──▶ wire.rs ──frames──▶ codec.rs ──objects──▶ watcher.rs ──▶ Event
//! ```

mod api;
mod cluster;
mod codec;
mod discovery;
mod resource;
#[cfg(test)]
mod tests;
mod watcher;
mod wire;

use std::any::Any;

pub use api::{Api, Failure};
pub use cluster::Cluster;
pub use resource::{BuiltIn, Scope, Slim, Target};
pub use watcher::{Verb, Watcher, try_access};

#[allow(dead_code, clippy::all)]
pub mod slim {
    include!(concat!(env!("OUT_DIR"), "/slim.rs"));
    #[cfg(test)]
    include!(concat!(env!("OUT_DIR"), "/slim.serde.rs"));
}

/// What a watcher has seen, in order.
pub enum Event {
    /// A list is about to be asked for, so it will be newer than all that has happened so far.
    Listing,
    /// A list has begun, as of this resource version. It may fail, and then another begins.
    Init(u64),
    /// The object exists, and is like this.
    Apply(Item),
    /// The object is gone, or has left the selection.
    Delete(Item),
    /// The list is complete: an object that was not applied since `Init` does not exist.
    InitDone,
    /// Every change up to this resource version has been told.
    Bookmark(u64),
    /// The watch is open, and changes arrive as they happen.
    Following,
    /// Changes are not arriving, for this reason. Nothing can be concluded about any object.
    Failed(Failure),
    /// The cluster does not serve the resource, which may be installed later.
    NotServed,
}

pub struct Item {
    pub namespace: String,
    pub name: String,
    /// In Unix seconds.
    pub created: i64,
    pub version: u64,
    /// A slim type or a `serde_json::Value`; or why it could not be decoded.
    pub object: Result<Box<dyn Any>, String>,
}

impl Item {
    pub fn id(&self) -> String {
        if self.namespace.is_empty() { self.name.clone() } else { [&self.namespace, "/", &self.name].concat() }
    }
}
