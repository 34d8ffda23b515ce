//! Follows keys in etcd, as `docs/protocol.md` describes. There is no I/O and no clock here.
//!
//! ```text
//! Event ──▶ machine.rs ──▶ Request, and perhaps an Update
//!             ├─ mirror.rs: what etcd holds
//!             ├─ verifier.rs: whether it is still the same store
//!             ├─ markers.rs: how far that can be trusted
//!             ├─ links.rs: which further key ranges the values name
//!             ├─ reload.rs: when to read everything
//!             └─ pace.rs: when changes from several watchers make one state
//! ```

mod delta;
mod links;
mod machine;
mod markers;
mod mirror;
#[cfg(test)]
mod model;
mod outbox;
mod pace;
mod reload;
#[cfg(test)]
mod tests;
mod verifier;

pub use delta::{Edit, Update};
pub use machine::{Event, Follower, Request};
