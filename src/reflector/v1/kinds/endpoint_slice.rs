//! Converts EndpointSlices to the v1 schema.

use crate::config::Settings;
use crate::labels;
use crate::messages::v1::endpoint_slice::{AddressType, Endpoint};
use crate::messages::v1::{EndpointSlice, Metadata};
use crate::reflector::definition::Reflector;
use crate::reflector::v1::addresses::ip;
use crate::reflector::v1::define::{LABELS, reflector};
use crate::reflector::v1::values::{endpoint_port, pick, target};
use crate::source::{BuiltIn, slim};

impl_slim!(slim::EndpointSlice, BuiltIn::namespaced::<Self>("discovery.k8s.io", "endpointslices", &["endpointslice"]));

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let columns = &[
        ("SERVICE", "service"),
        ("PORTS", "ports.port"),
        ("READY", "endpoints.?ready.addresses"),
        ("NOT-READY", "endpoints.!ready.addresses"),
    ];
    let wide = &[("NODE", "endpoints.node"), ("ZONE", "endpoints.zone"), LABELS];
    vec![reflector(settings, slice, columns).on_by_default().with_wide_columns(wide)]
}

fn slice(slice: &slim::EndpointSlice, metadata: Metadata) -> EndpointSlice {
    let types = [("IPv4", AddressType::Ipv4), ("IPv6", AddressType::Ipv6), ("FQDN", AddressType::Fqdn)];
    let ports =
        slice.ports.iter().cloned().map(|each| endpoint_port(each.name, &each.protocol, each.port, each.app_protocol));
    EndpointSlice {
        service: metadata.labels.get(labels::SERVICE_NAME).cloned().unwrap_or_default(),
        metadata: Some(metadata),
        address_type: pick(&slice.address_type, &types),
        endpoints: slice.endpoints.iter().cloned().map(|each| endpoint(each, &slice.address_type)).collect(),
        ports: ports.collect(),
    }
}

fn endpoint(endpoint: slim::endpoint_slice::Endpoint, address_type: &str) -> Endpoint {
    let conditions = endpoint.conditions.unwrap_or_default();
    let hints = endpoint.hints.unwrap_or_default();
    Endpoint {
        addresses: if address_type == "FQDN" {
            endpoint.addresses
        } else {
            endpoint.addresses.iter().map(ip).collect()
        },
        ready: conditions.ready.unwrap_or(true),
        serving: conditions.serving.unwrap_or(true),
        terminating: conditions.terminating.unwrap_or(false),
        hostname: endpoint.hostname,
        node: endpoint.node_name,
        zone: endpoint.zone,
        for_zones: hints.for_zones.into_iter().map(|hint| hint.name).collect(),
        for_nodes: hints.for_nodes.into_iter().map(|hint| hint.name).collect(),
        target: endpoint.target_ref.map(target),
    }
}
