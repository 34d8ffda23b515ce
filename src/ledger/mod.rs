//! Knows what each key of one prefix should hold and what etcd is known to hold, and hands out the
//! difference. It has no I/O, clock or locks: the caller says what happened, and when.
//!
//! ```text
//! want (book.rs) ──▶ slots ◀── observe (stored.rs)
//!                      └──▶ backlog.rs ──review, take (drain.rs)──▶ writes
//! ```

mod backlog;
mod book;
mod disputes;
mod drain;
#[cfg(test)]
mod model;
mod slot;
mod stored;
#[cfg(test)]
mod tests;

pub use book::Ledger;
pub use drain::{BatchLimits, Decision, Difference, Write};
pub use slot::{Cause, Change, Stage};
