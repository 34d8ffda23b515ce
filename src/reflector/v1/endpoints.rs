use super::{pick, protocol, reflector};
use crate::config::Settings;
use crate::messages::v1::endpoint_slice::{AddressType, Endpoint};
use crate::messages::v1::endpoints::{Address, Subset};
use crate::messages::v1::{EndpointPort, EndpointSlice, Endpoints, Metadata, Target};
use crate::reflector::Reflector;
use crate::source::slim;

pub fn endpoint_slices(settings: &Settings) -> Reflector {
    reflector(settings, slice, &[("SERVICE", "service"), ("PORTS", "ports.port"), ("ENDPOINTS", "endpoints.addresses")])
}

pub fn endpoints(settings: &Settings) -> Reflector {
    let endpoints = |endpoints: &slim::Endpoints, metadata| Endpoints {
        metadata: Some(metadata),
        subsets: endpoints.subsets.iter().cloned().map(subset).collect(),
    };
    reflector(settings, endpoints, &[("PORTS", "subsets.ports.port"), ("ADDRESSES", "subsets.addresses.ip")])
}

fn slice(slice: &slim::EndpointSlice, metadata: Metadata) -> EndpointSlice {
    let types = [("IPv4", AddressType::Ipv4), ("IPv6", AddressType::Ipv6), ("FQDN", AddressType::Fqdn)];
    let ports = slice.ports.iter().cloned().map(|each| port(each.name, &each.protocol, each.port, each.app_protocol));
    EndpointSlice {
        service: metadata.labels.get("kubernetes.io/service-name").cloned().unwrap_or_default(),
        metadata: Some(metadata),
        address_type: pick(&slice.address_type, &types),
        endpoints: slice.endpoints.iter().cloned().map(endpoint).collect(),
        ports: ports.collect(),
    }
}

fn endpoint(endpoint: slim::endpoint_slice::Endpoint) -> Endpoint {
    let (conditions, hints) = (endpoint.conditions.unwrap_or_default(), endpoint.hints.unwrap_or_default());
    Endpoint {
        addresses: endpoint.addresses,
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

fn subset(subset: slim::endpoints::Subset) -> Subset {
    let ready = subset.addresses.into_iter().map(|each| address(each, true));
    let not_ready = subset.not_ready_addresses.into_iter().map(|each| address(each, false));
    let ports =
        subset.ports.into_iter().map(|each| port(each.name, &each.protocol, Some(each.port), each.app_protocol));
    Subset { addresses: ready.chain(not_ready).collect(), ports: ports.collect() }
}

fn address(address: slim::endpoints::Address, ready: bool) -> Address {
    let target = address.target_ref.map(target);
    Address { ip: address.ip, ready, hostname: address.hostname, node: address.node_name, target }
}

fn port(name: String, protocol_name: &str, number: Option<i32>, app_protocol: String) -> EndpointPort {
    EndpointPort { name, protocol: protocol(protocol_name), port: number.map(|number| number as u32), app_protocol }
}

fn target(target: slim::ObjectReference) -> Target {
    Target { kind: target.kind, namespace: target.namespace, name: target.name, uid: target.uid }
}
