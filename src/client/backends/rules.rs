//! Applies kube-proxy's rules to one service on one node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::frontend::{Frontend, FrontendKind, HealthCheck};
use crate::client::accessors::addresses;
use crate::messages::v1::endpoint_slice::{AddressType, Endpoint};
use crate::messages::v1::service::ingress::IpMode;
use crate::messages::v1::service::{IpFamily, Port, SessionAffinity, TrafficPolicy, Type};
use crate::messages::v1::{EndpointSlice, Metadata, Protocol, Service};

/// kube-proxy ignores a service or a slice that has one of these labels.
const HIDING_LABELS: [&str; 2] = ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];

/// The back ends are chosen for this node.
#[derive(Debug)]
pub struct LocalNode {
    pub node: String,
    pub zone: String,
}

type EndpointsByAddress<'a> = BTreeMap<SocketAddr, &'a Endpoint>;

/// Returns the front ends of a service. `id` is the service's `namespace/name`.
pub fn frontends(id: &str, service: &Service, slices: &[&EndpointSlice], local_node: &LocalNode) -> Vec<Frontend> {
    let mut all = BTreeMap::new();
    if is_hidden(&service.metadata) || service.r#type() == Type::ExternalName {
        return Vec::new();
    }
    for cluster_ip in service.cluster_ip_addrs() {
        let family = family_of(cluster_ip);
        let address_type = if cluster_ip.is_ipv4() { AddressType::Ipv4 } else { AddressType::Ipv6 };
        let is_seen = |slice: &&EndpointSlice| slice.address_type() == address_type && !is_hidden(&slice.metadata);
        let slices: Vec<_> = slices.iter().copied().filter(is_seen).collect();
        let health_check = health_check(service, &slices, local_node);

        for port in service.ports.iter().filter(|port| port.protocol() != Protocol::Unrecognized) {
            let endpoints = endpoints(&port.name, port.protocol, &slices);
            let anywhere = cluster_wide(&endpoints, local_node);
            let local = on_node(&endpoints, local_node);
            for (kind, address, number) in port_addresses(service, port, cluster_ip) {
                let is_local = match kind {
                    FrontendKind::ClusterIp => service.internal_traffic_policy() == TrafficPolicy::Local,
                    _ => service.external_traffic_policy() == TrafficPolicy::Local,
                };
                let backends = if is_local { &local } else { &anywhere };
                let frontend = Frontend {
                    service: id.to_owned(),
                    port_name: port.name.clone(),
                    kind,
                    family,
                    address,
                    protocol: port.protocol(),
                    port: number,
                    backends: backends.clone(),
                    internal_backends: if kind == FrontendKind::ClusterIp { backends } else { &anywhere }.clone(),
                    is_local,
                    affinity: (service.session_affinity() == SessionAffinity::ClientIp)
                        .then(|| Duration::from_secs(service.session_affinity_seconds.into())),
                    source_ranges: if kind == FrontendKind::LoadBalancer {
                        source_ranges(service, family)
                    } else {
                        Vec::new()
                    },
                    health_check,
                };
                all.entry(frontend.identity()).or_insert(frontend);
            }
        }
    }
    let mut all: Vec<_> = all.into_values().collect();
    all.sort_by_key(|frontend| frontend.kind);
    all
}

fn is_hidden(metadata: &Option<Metadata>) -> bool {
    metadata.as_ref().is_some_and(|metadata| HIDING_LABELS.iter().any(|label| metadata.labels.contains_key(*label)))
}

fn family_of(address: IpAddr) -> IpFamily {
    if address.is_ipv4() { IpFamily::Ipv4 } else { IpFamily::Ipv6 }
}

fn port_number(number: u32) -> Option<u16> {
    number.try_into().ok().filter(|number| *number != 0)
}

/// Returns the addresses at which one service port is reachable in the family of `cluster_ip`. If an address is listed
/// twice, the caller uses the first entry. Load-balancer addresses therefore come before external IPs, so that their
/// source ranges apply.
fn port_addresses(service: &Service, port: &Port, cluster_ip: IpAddr) -> Vec<(FrontendKind, Option<IpAddr>, u16)> {
    let balancers = service.load_balancer_ingress.iter().filter(|ingress| ingress.ip_mode() == IpMode::Vip);
    let balancers = addresses(balancers.map(|ingress| &ingress.ip)).map(|ip| (FrontendKind::LoadBalancer, ip));
    let external = service.external_ip_addrs().map(|ip| (FrontendKind::ExternalIp, ip));
    let mut found = Vec::new();
    for (kind, address) in [(FrontendKind::ClusterIp, cluster_ip)].into_iter().chain(balancers).chain(external) {
        if family_of(address) == family_of(cluster_ip) {
            found.extend(port_number(port.port).map(|number| (kind, Some(address), number)));
        }
    }
    found.extend(port_number(port.node_port).map(|number| (FrontendKind::NodePort, None, number)));
    found
}

fn endpoints<'a>(port_name: &str, protocol: i32, slices: &[&'a EndpointSlice]) -> EndpointsByAddress<'a> {
    let mut endpoints = EndpointsByAddress::new();
    for slice in slices {
        let serving = slice.ports.iter().filter(|each| each.name == port_name && each.protocol == protocol);
        for number in serving.filter_map(|each| port_number(each.port?)) {
            for endpoint in &slice.endpoints {
                let Some(address) = endpoint.ip_addr().map(|ip| SocketAddr::new(ip, number)) else { continue };
                // A new pod can get the address of one that is still terminating.
                if !endpoint.terminating || !endpoints.contains_key(&address) {
                    endpoints.insert(address, endpoint);
                }
            }
        }
    }
    endpoints
}

/// Returns the back ends for the traffic policy `Cluster`. Topology hints apply only if every ready endpoint has them,
/// and at least one hint names this node or its zone.
fn cluster_wide(endpoints: &EndpointsByAddress, local_node: &LocalNode) -> Arc<[SocketAddr]> {
    let hinted = |hints: fn(&Endpoint) -> &[String], name: &String| {
        let all_have_hints = endpoints.values().all(|endpoint| !endpoint.ready || !hints(endpoint).is_empty());
        choose(endpoints, |endpoint| all_have_hints && endpoint.ready && hints(endpoint).contains(name))
    };
    hinted(|endpoint| &endpoint.for_nodes, &local_node.node)
        .or_else(|| hinted(|endpoint| &endpoint.for_zones, &local_node.zone))
        .or_else(|| choose(endpoints, |endpoint| endpoint.ready))
        .or_else(|| choose(endpoints, is_draining))
        .unwrap_or_default()
}

fn on_node(endpoints: &EndpointsByAddress, local_node: &LocalNode) -> Arc<[SocketAddr]> {
    choose(endpoints, |endpoint| endpoint.node == local_node.node && endpoint.ready)
        .or_else(|| choose(endpoints, |endpoint| endpoint.node == local_node.node && is_draining(endpoint)))
        .unwrap_or_default()
}

fn is_draining(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}

/// Returns the addresses of the chosen endpoints, or `None` if no endpoint is chosen.
fn choose(endpoints: &EndpointsByAddress, is_chosen: impl Fn(&Endpoint) -> bool) -> Option<Arc<[SocketAddr]>> {
    let chosen: Arc<[_]> = endpoints.iter().filter(|(_, each)| is_chosen(each)).map(|(address, _)| *address).collect();
    (!chosen.is_empty()).then_some(chosen)
}

fn source_ranges(service: &Service, family: IpFamily) -> Vec<IpNet> {
    let ranges = service.load_balancer_source_ranges.iter().filter_map(|range| range.trim().parse::<IpNet>().ok());
    let ranges: Vec<_> = ranges.filter(|range| family_of(range.addr()) == family).collect();
    if ranges.iter().any(|range| range.prefix_len() == 0) { Vec::new() } else { ranges }
}

fn health_check(service: &Service, slices: &[&EndpointSlice], local_node: &LocalNode) -> Option<HealthCheck> {
    let is_needed = service.r#type() == Type::LoadBalancer && service.external_traffic_policy() == TrafficPolicy::Local;
    let port = port_number(service.health_check_node_port).filter(|_| is_needed)?;
    let mut ready = BTreeSet::new();
    // Endpoints count even if the service does not have their port, as in kube-proxy.
    let served: BTreeSet<_> =
        slices.iter().flat_map(|slice| &slice.ports).map(|port| (&port.name, port.protocol)).collect();
    for (name, protocol) in served {
        let endpoints = endpoints(name, protocol, slices).into_iter();
        ready.extend(
            endpoints.filter(|(_, each)| each.ready && each.node == local_node.node).map(|(address, _)| address.ip()),
        );
    }
    Some(HealthCheck { port, local_endpoints: ready.len() })
}
