//! Follows keys in etcd, as `docs/protocol.md` describes. This module does no I/O and reads no clock.
//!
//! ```text
//! Completion ──▶ machine.rs ──▶ Request, and perhaps an Update
//!                  ├─ mirror.rs tracks which keys etcd holds.
//!                  ├─ verifier.rs checks that the store has not been replaced.
//!                  ├─ markers.rs tracks whether the keys are complete and current.
//!                  ├─ links.rs tracks the further key ranges that the values name.
//!                  ├─ reload.rs decides when to read all keys.
//!                  └─ pace.rs decides when changes from several watchers form one state.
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
pub use machine::{Completion, Follower, Request};
