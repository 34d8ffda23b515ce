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

use crate::reflector::definition::Reflector;

pub fn reflectors() -> Vec<Reflector> {
    vec![
        namespace::reflector(),
        node::reflector(),
        pod::reflector(),
        service::reflector(),
        endpoints::reflector(),
        policy::reflector(),
        sfc::reflector(),
    ]
}
