//! Converts Namespaces to the contiv schema.

use super::define::{ContivMessage, Lost, every_object, labels};
use crate::messages::contiv::{Label, Namespace};
use crate::reflector::definition::Reflector;
use crate::source::slim;

pub fn reflector() -> Reflector {
    every_object("k8s/namespace/", namespace, &[]).with_wide_columns(&[("LABELS", "label")])
}

impl ContivMessage for Namespace {
    fn labels(&mut self) -> &mut [Label] {
        &mut self.label
    }
}

fn namespace(_: &slim::Namespace, metadata: &slim::Metadata, _: &mut Lost) -> Result<Namespace, String> {
    Ok(Namespace { name: metadata.name.clone(), label: labels(&metadata.labels) })
}
