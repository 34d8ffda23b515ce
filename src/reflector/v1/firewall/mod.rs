//! Computes network policy once for all nodes. `docs/firewall.md` describes the keys.
//!
//! It fails closed with no order among its writes, for two reasons. A set's id stands for a selection, so
//! whatever is in a set has met that selection. And a pod's own entry says whether it is isolated, so a
//! policy or a peer that is missing can only take away what is allowed.

mod index;
#[cfg(test)]
pub mod model;
mod pod;
mod policy;
mod restrict;
mod selection;
#[cfg(test)]
mod tests;
mod tokens;

use anyhow::{Result, bail, ensure};
use index::Firewall;

use super::define::base;
use crate::config::Settings;
use crate::keyspace::Layout;
use crate::keyspace::firewall::FOLDER;
use crate::messages::v1::FirewallEntry;
use crate::reflector::definition::{Reflector, Resource};
use crate::source::{Slim, Target, slim};

pub fn reflector(settings: &Settings) -> Reflector {
    // In the order of the constants in `index.rs`.
    let kinds = [slim::Pod::RESOURCE, slim::Namespace::RESOURCE, slim::NetworkPolicy::RESOURCE];
    let (resources, encoding) = (kinds.map(|kind| Resource::all(Target::BuiltIn(kind))), settings.encoding);
    let columns = &[
        ("NODE", "pod.node"),
        ("IPS", "pod.ips"),
        ("INGRESS", "pod.ingressDefault"),
        ("EGRESS", "pod.egressDefault"),
        ("POLICY", "policy.name"),
        ("PEER-IPS", "member.ips"),
    ];
    let new_index = Box::new(move || Box::new(Firewall::new(encoding)) as _);
    base::<FirewallEntry>(settings, FOLDER, Layout::Free, resources.into(), new_index, columns)
        .with_wide_columns(&[("POLICY-SETS", "pod.policySets")])
}

/// A hidden policy would leave pods open, and a hidden pod would be shut out.
pub fn check_sees_everything(reflector: &Reflector, settings: &Settings) -> Result<()> {
    const ADVICE: &str = "remove it, or run the firewall in an instance of its own, with `--resources firewall`";
    for (field, names) in [("include", &settings.namespaces.include), ("exclude", &settings.namespaces.exclude)] {
        ensure!(names.is_empty(), "namespaces.{field}: it would hide objects from the firewall; {ADVICE}");
    }
    for plural in reflector.resources.iter().map(|resource| resource.target.plural()) {
        if settings.resources.get(plural).is_some_and(|choice| choice.has_selector()) {
            bail!("resources.{plural}: its selector would hide objects from the firewall; {ADVICE}");
        }
    }
    Ok(())
}
