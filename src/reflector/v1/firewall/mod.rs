//! Computes network policy once for all nodes. `docs/firewall.md` describes the keys.
//!
//! The engine shows readers only whole changes. Beyond that, a key that is missing can only take access away, unless it
//! is part of a denial. Such keys are in sets of their own, whose names say so.
//!
//! ```text
//! index.rs ──policies──▶ policies.rs and budgets ──those that fit the limits─▶ matcher.rs ──▶ entries.rs ──▶ keys
//!    ├───────cluster-wide policies──▶ cluster_policies.rs ──▶ nodes.rs, and ─────▲
//!    └───────pods and namespaces─────────────────────────────────────────────────▲
//! ```

mod budget;
mod cluster_policies;
mod entries;
mod index;
mod label_index;
mod labels;
mod matcher;
#[cfg(test)]
pub mod model;
mod nodes;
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
use crate::reflector::cluster_policy;
use crate::reflector::definition::{Columns, Coverage, ErrorPolicy, Reflector};
use crate::reflector::join::JoinBuilder;
use crate::source::{Json, slim};

const COLUMNS: Columns = &[
    ("NODE", "pod.node"),
    ("IPS", "pod.ips"),
    ("INGRESS", "pod.ingressDefault"),
    ("EGRESS", "pod.egressDefault"),
    ("POLICY", "policy.name"),
    ("PEER-IPS", "member.ips"),
];

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let mut kinds = JoinBuilder::new().with::<slim::Pod>().with::<slim::Namespace>().with::<slim::NetworkPolicy>();
    let Settings { encoding, firewall_limits, cluster_policies, .. } = *settings;
    if cluster_policies {
        kinds = kinds.with::<slim::Node>().with_target::<Json>(cluster_policy::target());
    }
    let new_join = move || Firewall::new(encoding, firewall_limits, cluster_policies);
    let mut reflector = join::<FirewallEntry, _>(settings, FOLDER, kinds, new_join, COLUMNS);
    reflector.reads.coverage = Coverage::EveryObject;
    reflector.storage.on_error = ErrorPolicy::FailClosed;
    vec![reflector.with_wide_columns(&[("POLICY-SETS", "pod.policySets")])]
}
