//! Converts Namespaces to the v1 schema.

use crate::config::Settings;
use crate::messages::v1::Namespace;
use crate::reflector::definition::Reflector;
use crate::reflector::v1::define::{LABELS, reflector};
use crate::source::{BuiltIn, slim};

impl_slim!(slim::Namespace, BuiltIn::cluster_scoped::<Self>("", "namespaces", &["namespace", "ns"]));

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let namespace = |_: &slim::Namespace, metadata| Namespace { metadata: Some(metadata) };
    vec![reflector(settings, namespace, &[LABELS]).on_by_default().with_wide_columns(&[])]
}
