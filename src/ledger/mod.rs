//! Tracks the wanted value and the stored value of each key under one prefix, and turns the differences into writes.
//!
//! The ledger has no I/O, clock or locks. The caller reports what has happened, and at what time.
//!
//! ```text
//! want (wanted.rs) ──▶ slots ◀── observe (stored.rs)
//!                        └──▶ backlog.rs ──review, take (drain.rs)──▶ writes
//! ```

mod backlog;
mod disputes;
mod drain;
#[cfg(test)]
mod model;
mod slot;
mod stored;
#[cfg(test)]
mod tests;
mod wanted;
mod write_queues;

pub use drain::{BatchLimits, Decision, Difference, Write};
pub use slot::{Cause, Change, Stage};
pub use wanted::Ledger;
pub use write_queues::QueueId;
