//! Decides whether this instance may write to etcd, and makes every write conditional on its leadership.
//!
//! ```text
//! campaign.rs ──▶ identity.rs checks that the keys belong to this cluster.
//!      └────────▶ election.rs ──▶ fence.rs defines the Leadership, through which every write goes.
//! claim.rs checks that a custom reflector owns its prefix.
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
mod lease;
mod reports;

pub use campaign::{Campaign, ElectionStatus, TermHandle};
pub use claim::{Claimant, PrefixAccess};
pub use claim_search::claims_of;
pub use compaction::COMPACTION_DENIED;
pub use election::{Candidacy, Candidate, candidates, is_wanted};
pub use error::Error;
pub use fence::{KeyRevision, Leadership, Operation};
pub use heartbeat::keep_heartbeats;
pub use identity::IdentityGuard;
pub use lag::keep_lag_markers;
pub use reports::keep_reporting;
