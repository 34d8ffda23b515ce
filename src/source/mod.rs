//! Lists and watches the cluster. Built-in kinds arrive as protobuf and are decoded into slim types;
//! any other resource arrives as JSON.
//!
//! ```text
//! watcher.rs decides ──▶ feed.rs asks ──▶ requests.rs ──▶ api.rs ──▶ transport.rs ──▶ pool.rs
//!                           │◀── objects ── codec.rs ◀── wire.rs ◀── bytes
//!                           └──▶ worker.rs ──▶ Event ──▶ input.rs: the state of one input
//! ```

mod api;
mod busy;
mod cluster;
mod codec;
mod credentials;
mod discovery;
mod event;
mod failure;
mod feed;
mod identity;
mod input;
mod json_list;
mod kubeconfig;
mod pool;
mod proxy;
mod repair;
mod requests;
mod resource;
mod single_flight;
pub mod slim;
#[cfg(test)]
mod tests;
mod token;
mod transport;
mod version;
pub mod watcher;
mod wire;
mod worker;

pub use api::Api;
pub use busy::{Busy, BusyClock};
pub use cluster::Cluster;
pub use discovery::resolve;
pub use event::{Event, Item, Json};
pub use failure::Failure;
pub use feed::{Feed, Selection, Source};
pub use identity::Identity;
pub use input::{Effect, Input, Phase};
pub use requests::{Verb, list_once, try_access};
pub use resource::{BuiltIn, Scope, Served, Slim, Target};
pub use version::{UNKNOWN_VERSION, Version};
pub use worker::Converter;
