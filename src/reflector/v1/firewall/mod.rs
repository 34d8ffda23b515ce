//! Computes network policy once for all nodes. `docs/firewall.md` describes the keys.
//!
//! The firewall fails closed in whatever order its keys are written, for two reasons. First, a set's id is the hash of
//! a selector, so every member of a set has matched that selector. Second, a pod's own entry says whether the pod is
//! isolated, so a missing policy or peer can only take access away.
//!
//! ```text
//! index.rs ──policies──▶ policies.rs and budgets ──those that fit the limits─▶ matcher.rs ──▶ entries.rs ──▶ keys
//!    └───────pods and namespaces─────────────────────────────────────────────────▲
//! ```

mod budget;
mod entries;
mod index;
mod label_index;
mod labels;
mod matcher;
#[cfg(test)]
pub mod model;
mod pods;
mod policies;
mod policy;
mod restrict;
mod scans;
mod selector;
mod sets;
#[cfg(test)]
mod tests;
mod total_budget;

use index::Firewall;

use super::define::join;
use crate::config::Settings;
use crate::keyspace::firewall::FOLDER;
use crate::messages::v1::FirewallEntry;
use crate::reflector::definition::{Columns, Coverage, ErrorPolicy, Reflector};
use crate::reflector::join::JoinBuilder;
use crate::source::slim;

const COLUMNS: Columns = &[
    ("NODE", "pod.node"),
    ("IPS", "pod.ips"),
    ("INGRESS", "pod.ingressDefault"),
    ("EGRESS", "pod.egressDefault"),
    ("POLICY", "policy.name"),
    ("PEER-IPS", "member.ips"),
];

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let kinds = JoinBuilder::new().with::<slim::Pod>().with::<slim::Namespace>().with::<slim::NetworkPolicy>();
    let Settings { encoding, firewall_limits, .. } = *settings;
    let new_join = move || Firewall::new(encoding, firewall_limits);
    let mut reflector = join::<FirewallEntry, _>(settings, FOLDER, kinds, new_join, COLUMNS);
    reflector.reads.coverage = Coverage::EveryObject;
    reflector.storage.on_error = ErrorPolicy::FailClosed;
    vec![reflector.with_wide_columns(&[("POLICY-SETS", "pod.policySets")])]
}
