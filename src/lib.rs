//! ksr, the Kubernetes State Reflector, keeps an etcd key space equal to a cluster.
//!
//! This library is for the agents that read it: the message types, and [`client`]. Depend on it with
//! `default-features = false` to leave out the reflector itself.

pub mod client;
mod keyspace;
mod messages;
mod retry;
mod store;
mod text;

pub use messages::{contiv, v1};

#[cfg(feature = "reflector")]
mod admin;
#[cfg(feature = "reflector")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "reflector")]
mod config;
#[cfg(feature = "reflector")]
mod engine;
#[cfg(feature = "reflector")]
mod ledger;
#[cfg(feature = "reflector")]
mod logging;
#[cfg(feature = "reflector")]
mod schema;
#[cfg(feature = "reflector")]
mod source;
#[cfg(feature = "reflector")]
mod status;
