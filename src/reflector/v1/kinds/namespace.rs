//! Converts Namespaces to the v1 schema.

use crate::config::Settings;
use crate::messages::v1::Namespace;
use crate::reflector::definition::Reflector;
use crate::reflector::v1::define::{LABELS, reflector};
use crate::source::{BuiltIn, Slim, slim};

impl Slim for slim::Namespace {
    const RESOURCE: &BuiltIn = &BuiltIn::cluster_scoped::<Self>("", "namespaces", &["namespace", "ns"]);

    fn metadata(&self) -> Option<&slim::Metadata> {
        self.metadata.as_ref()
    }
}

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let namespace = |_: &slim::Namespace, metadata| Namespace { metadata: Some(metadata) };
    vec![reflector(settings, namespace, &[LABELS]).on_by_default().with_wide_columns(&[])]
}
