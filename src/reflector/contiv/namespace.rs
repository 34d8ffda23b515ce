//! Converts Namespaces to the contiv schema.

use super::define::{Kind, Lost, labels};
use crate::messages::contiv::{Label, Namespace};
use crate::reflector::definition::Columns;
use crate::source::slim;

pub struct Namespaces;

impl Kind for Namespaces {
    type Object = slim::Namespace;
    type Message = Namespace;
    const FOLDER: &str = "k8s/namespace/";
    const WIDE_COLUMNS: Columns = &[("LABELS", "label")];

    fn convert(_: &slim::Namespace, metadata: &slim::Metadata, _: &mut Lost) -> Result<Option<Namespace>, String> {
        Ok(Some(Namespace { name: metadata.name.clone(), label: labels(&metadata.labels) }))
    }

    fn labels(namespace: &mut Namespace) -> &mut [Label] {
        &mut namespace.label
    }
}
