//! Puts the objects of a file into namespaces, as kubectl would.

use super::object::Manifest;
use crate::config::{Schema, Settings};
use crate::reflector::{Reflector, cluster_policy, every_built_in};
use crate::source::Target;

/// Sets the namespace of each object that needs one. Returns a note if a namespace was a guess: without an API server,
/// ksr knows only for built-in kinds whether they are namespaced.
pub fn fill_in_namespaces(settings: &Settings, manifests: &mut [Manifest], given: Option<&str>) -> Option<String> {
    let built_in = every_built_in(Schema::V1, settings);
    let cluster_policies = cluster_policy::target();
    let mut note = None;
    for manifest in manifests {
        let target = built_in.iter().map(Reflector::target).find(|target| manifest.is_of(target));
        if matches!(target, Some(Target::BuiltIn(kind)) if !kind.namespaced) || manifest.is_of(&cluster_policies) {
            manifest.clear_namespace();
        } else if manifest.namespace().is_empty() && given != Some("") {
            if target.is_none() && given.is_none() && !manifest.is_workload() {
                let kind = &manifest.kind;
                note =
                    Some(format!("Taking a {kind} to be in the namespace default. If the kind has none, pass -n ''."));
            }
            manifest.set_namespace(given.unwrap_or("default"));
        }
    }
    note
}
