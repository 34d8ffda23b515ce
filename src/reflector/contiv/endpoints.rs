//! Converts Endpoints to the contiv schema.

use super::define::{ContivMessage, Lost, every_object};
use crate::messages::contiv::Endpoints;
use crate::messages::contiv::endpoints::{Address, Port, Reference, Subset};
use crate::reflector::definition::Reflector;
use crate::source::slim;

pub fn reflector() -> Reflector {
    let columns = &[
        ("PORTS", "endpoint_subsets.ports.port"),
        ("READY", "endpoint_subsets.addresses.ip"),
        ("NOT-READY", "endpoint_subsets.not_ready_addresses.ip"),
    ];
    let wide = &[("NODE", "endpoint_subsets.addresses.node_name")];
    every_object("k8s/endpoints/", endpoints, columns).with_wide_columns(wide)
}

impl ContivMessage for Endpoints {}

fn endpoints(endpoints: &slim::Endpoints, metadata: &slim::Metadata, _: &mut Lost) -> Result<Endpoints, String> {
    Ok(Endpoints {
        name: metadata.name.clone(),
        namespace: metadata.namespace.clone(),
        endpoint_subsets: endpoints.subsets.iter().cloned().map(subset).collect(),
    })
}

fn subset(subset: slim::endpoints::Subset) -> Subset {
    let ports = subset.ports.into_iter().map(|port| Port { name: port.name, port: port.port, protocol: port.protocol });
    Subset {
        addresses: subset.addresses.into_iter().map(address).collect(),
        not_ready_addresses: subset.not_ready_addresses.into_iter().map(address).collect(),
        ports: ports.collect(),
    }
}

fn address(address: slim::endpoints::Address) -> Address {
    let target_ref = address.target_ref.map(|target| Reference {
        kind: target.kind,
        namespace: target.namespace,
        name: target.name,
        uid: target.uid,
        api_version: target.api_version,
        resource_version: target.resource_version,
    });
    Address { ip: address.ip, host_name: address.hostname, node_name: address.node_name, target_ref }
}
