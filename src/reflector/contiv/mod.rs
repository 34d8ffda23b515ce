//! Implements the schema of Contiv-VPP's contiv-ksr, byte for byte as Contiv-VPP's agents expect it.

mod define;
mod endpoints;
mod namespace;
mod node;
mod node_cleanup;
mod pod;
mod policy;
mod service;
mod sfc;
pub mod stats;

use define::reflector;

use crate::reflector::definition::Reflector;

pub fn reflectors() -> Vec<Reflector> {
    vec![
        reflector::<namespace::Namespaces>(),
        reflector::<node::Nodes>(),
        reflector::<pod::Pods>(),
        reflector::<service::Services>(),
        reflector::<endpoints::Endpoints>(),
        reflector::<policy::Policies>(),
        reflector::<sfc::SfcPods>(),
    ]
}
