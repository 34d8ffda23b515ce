//! ksr, the Kubernetes State Reflector, keeps an etcd key space equal to a cluster.
//!
//! This library is for the agents that read that key space. It has the message types, the [`client`], and a
//! store for [`testing`]. Depend on it with `default-features = false` to leave out the reflector itself.

// The client uses only a part of the modules that it shares with the program.
#![cfg_attr(not(feature = "reflector"), allow(dead_code, unused_imports))]

mod blocks;
pub mod client;
mod etcd;
mod keyspace;
mod labels;
mod messages;
mod ports;
mod retry;
pub mod testing;
mod text;
mod tls;

pub use messages::{contiv, v1};

// These pages are included so that their example programs are compiled with the tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/agents.md")]
struct AgentsPage;
#[cfg(doctest)]
#[doc = include_str!("../docs/production-agents.md")]
struct ProductionAgentsPage;
#[cfg(doctest)]
#[doc = include_str!("../docs/firewall.md")]
struct FirewallPage;
#[cfg(doctest)]
#[doc = include_str!("../docs/addresses.md")]
struct AddressesPage;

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
mod expression;
#[cfg(feature = "reflector")]
mod gateway;
#[cfg(feature = "reflector")]
mod leader;
#[cfg(feature = "reflector")]
mod ledger;
#[cfg(feature = "reflector")]
mod listener;
#[cfg(feature = "reflector")]
mod logging;
#[cfg(feature = "reflector")]
mod reflector;
#[cfg(feature = "reflector")]
mod selector;
#[cfg(feature = "reflector")]
mod sharing;
#[cfg(feature = "reflector")]
mod source;
#[cfg(feature = "reflector")]
mod spelling;
#[cfg(feature = "reflector")]
mod status;
