//! Decides whether this instance may write, and makes every write conditional on that.
//!
//! ```text
//! campaign.rs ──▶ election.rs ──▶ fence.rs: a Leadership, through which every write goes
//! ```

mod campaign;
mod compaction;
mod election;
mod error;
mod fence;
mod node_cleanup;

pub use campaign::{Campaign, Role};
pub use election::{Candidacy, Candidate, candidates};
pub use error::Error;
pub use fence::{Leadership, Operation};
pub use node_cleanup::clean_up_nodes;
