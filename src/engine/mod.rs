//! Connects the cluster's inputs to etcd, on one thread.
//!
//! Every event updates one side of a ledger: what a key should hold, or what etcd holds. The difference is then
//! written. Start-up, resync and recovery are only such events, and have no code of their own.
//!
//! This is the path of one change, such as a deleted pod:
//!
//! ```text
//! feeds.rs        receives the watch event from the API server
//! machine.rs      takes it in as one step of the engine
//! router.rs       passes it to each reflector that reads that input
//! reconciler.rs   has the reflector's index turn it into keys, and tells the ledger what they should hold
//! atomic.rs       lets the ledger take only whole changes, if the reflector is the firewall
//! gate.rs         holds a key back if its input cannot be trusted yet, and ownership/ checks its owner records
//! term.rs         gathers the keys into transactions
//! session.rs      sends each transaction to etcd, whose watches bring it to the agents
//! ```
//!
//! `run.rs` is the loop around these. Only it, `feeds.rs` and `session.rs` do I/O, so `simulation/` can drive the
//! rest with no servers.

mod atomic;
mod change_queue;
mod dependencies;
mod earlier_wait;
mod feeds;
mod gate;
mod health;
mod ids;
mod inputs;
mod journal;
mod machine;
mod markers;
mod options;
mod over_limit;
mod ownership;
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
mod whole_changes;

pub use feeds::Feeds;
pub use ids::Folder;
pub use inputs::input_count;
pub use reconciler::Reconciler;
pub use router::Router;
pub use run::{Controls, run};
