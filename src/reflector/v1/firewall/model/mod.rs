//! Gives the firewall's tests random objects, a plain evaluator of Kubernetes' specification, and agents.

mod agents;
mod evaluator;
mod objects;

pub use agents::Agents;
pub use evaluator::{Flow, Objects};
pub use objects::{IDS, PORTS, addresses, decoded, random_object, random_resource};

use crate::config::FirewallLimits;

/// Returns limits that the random objects often reach.
pub fn tight_limits() -> FirewallLimits {
    FirewallLimits {
        broad_selectors: 2,
        selectors_per_label: 1,
        matches: 4,
        matches_per_pod: 1,
        ranges: 110,
        total_matches: 4,
        total_matches_per_pod: 2,
        cluster_broad_selectors: 2,
        ..FirewallLimits::default()
    }
}
