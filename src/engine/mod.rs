//! Joins the parts on one thread. Whatever happens updates a side of a ledger, and then the
//! difference drains: start-up, resync and recovery have no code of their own.
//!
//! ```text
//! feeds.rs ───events──▶ machine.rs ──actions──▶ session.rs ──▶ etcd       run.rs is the loop
//!                         │  ├─ term.rs: batches and their answers
//!                         │  └─ report.rs ──▶ Status
//!                         └─ reflections.rs ─▶ reflection.rs: index, ledgers, gate.rs, bids.rs, markers.rs
//! ```
//!
//! Only `run.rs`, `feeds.rs` and `session.rs` do I/O. `simulation/` drives the rest with no servers.

mod bids;
mod dependencies;
mod feeds;
mod gate;
mod health;
mod inputs;
mod journal;
mod machine;
mod markers;
mod problems;
mod reconciler;
mod report;
mod restriction;
mod router;
mod run;
mod session;
#[cfg(test)]
mod simulation;
mod term;

pub use feeds::Feeds;
pub use inputs::input_count;
pub use reconciler::{Folder, Reconciler};
pub use router::Router;
pub use run::{Controls, run};
