//! Decides whether this instance may write, and makes every write conditional on that.
//!
//! ```text
//! campaign.rs ──▶ identity.rs: are these this cluster's keys?
//!      └────────▶ election.rs ──▶ fence.rs: a Leadership, through which every write goes
//! claim.rs: is this custom prefix ours?
//! ```

mod campaign;
mod claim;
mod claim_search;
mod compaction;
mod conversion;
mod election;
mod error;
mod fence;
mod heartbeat;
mod identity;
mod lag;
mod reports;

pub use campaign::{Campaign, Lead, Standing};
pub use claim::{Claimant, PrefixAccess};
pub use claim_search::claims_of;
pub use compaction::COMPACTION_DENIED;
pub use election::{Candidacy, Candidate, candidates};
pub use error::Error;
pub use fence::{KeyRevision, Leadership, Operation};
pub use identity::Guard;
pub use lag::keep_lag_markers;
pub use reports::keep_reporting;
