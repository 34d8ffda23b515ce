//! kube-proxy's rules, for one service on one node.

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

/// kube-proxy does not see a service or a slice that has one of these labels.
const HIDING_LABELS: [&str; 2] = ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];

/// The node that the answers are for.
#[derive(Debug)]
pub struct Place {
    pub node: String,
    pub zone: String,
}

type Endpoints<'a> = BTreeMap<SocketAddr, &'a Endpoint>;

/// `id` is the service's `namespace/name`.
pub fn frontends(id: &str, service: &Service, slices: &[&EndpointSlice], place: &Place) -> Vec<Frontend> {
    let mut all = BTreeMap::new();
    if is_hidden(&service.metadata) || service.r#type() == Type::ExternalName {
        return Vec::new();
    }
    for cluster_ip in service.cluster_ip_addrs() {
        let family = family_of(cluster_ip);
        let address_type = if cluster_ip.is_ipv4() { AddressType::Ipv4 } else { AddressType::Ipv6 };
        let is_seen = |slice: &&EndpointSlice| slice.address_type() == address_type && !is_hidden(&slice.metadata);
        let slices: Vec<_> = slices.iter().copied().filter(is_seen).collect();
        let health_check = health_check(service, &slices, place);

        for port in service.ports.iter().filter(|port| port.protocol() != Protocol::Unrecognized) {
            let endpoints = endpoints(&port.name, port.protocol, &slices);
            let (anywhere, local) = (cluster_wide(&endpoints, place), on_node(&endpoints, place));
            for (kind, address, number) in entrances(service, port, cluster_ip) {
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

/// The ways to one port in one family. Where an address has two roles the first counts, so that a load
/// balancer's source ranges hold.
fn entrances(service: &Service, port: &Port, cluster_ip: IpAddr) -> Vec<(FrontendKind, Option<IpAddr>, u16)> {
    let balancers = service.load_balancer_ingress.iter().filter(|ingress| ingress.ip_mode() == IpMode::Vip);
    let balancers = addresses(balancers.map(|ingress| &ingress.ip)).map(|ip| (FrontendKind::LoadBalancer, ip));
    let external = service.external_ip_addrs().map(|ip| (FrontendKind::ExternalIp, ip));
    let mut entrances = Vec::new();
    for (kind, address) in [(FrontendKind::ClusterIp, cluster_ip)].into_iter().chain(balancers).chain(external) {
        if family_of(address) == family_of(cluster_ip) {
            entrances.extend(port_number(port.port).map(|number| (kind, Some(address), number)));
        }
    }
    entrances.extend(port_number(port.node_port).map(|number| (FrontendKind::NodePort, None, number)));
    entrances
}

fn endpoints<'a>(port_name: &str, protocol: i32, slices: &[&'a EndpointSlice]) -> Endpoints<'a> {
    let mut endpoints = Endpoints::new();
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

/// Hints count only if every ready endpoint has them and one is meant for this place.
fn cluster_wide(endpoints: &Endpoints, place: &Place) -> Arc<[SocketAddr]> {
    let hinted = |hints: fn(&Endpoint) -> &[String], name: &String| {
        let all_have_hints = endpoints.values().all(|endpoint| !endpoint.ready || !hints(endpoint).is_empty());
        choose(endpoints, |endpoint| all_have_hints && endpoint.ready && hints(endpoint).contains(name))
    };
    hinted(|endpoint| &endpoint.for_nodes, &place.node)
        .or_else(|| hinted(|endpoint| &endpoint.for_zones, &place.zone))
        .or_else(|| choose(endpoints, |endpoint| endpoint.ready))
        .or_else(|| choose(endpoints, is_draining))
        .unwrap_or_default()
}

fn on_node(endpoints: &Endpoints, place: &Place) -> Arc<[SocketAddr]> {
    choose(endpoints, |endpoint| endpoint.node == place.node && endpoint.ready)
        .or_else(|| choose(endpoints, |endpoint| endpoint.node == place.node && is_draining(endpoint)))
        .unwrap_or_default()
}

fn is_draining(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}

/// `None` if there is none.
fn choose(endpoints: &Endpoints, is_chosen: impl Fn(&Endpoint) -> bool) -> Option<Arc<[SocketAddr]>> {
    let chosen: Arc<[_]> = endpoints.iter().filter(|(_, each)| is_chosen(each)).map(|(address, _)| *address).collect();
    (!chosen.is_empty()).then_some(chosen)
}

fn source_ranges(service: &Service, family: IpFamily) -> Vec<IpNet> {
    let ranges = service.load_balancer_source_ranges.iter().filter_map(|range| range.trim().parse::<IpNet>().ok());
    let ranges: Vec<_> = ranges.filter(|range| family_of(range.addr()) == family).collect();
    if ranges.iter().any(|range| range.prefix_len() == 0) { Vec::new() } else { ranges }
}

fn health_check(service: &Service, slices: &[&EndpointSlice], place: &Place) -> Option<HealthCheck> {
    let is_needed = service.r#type() == Type::LoadBalancer && service.external_traffic_policy() == TrafficPolicy::Local;
    let port = port_number(service.health_check_node_port).filter(|_| is_needed)?;
    let mut ready = BTreeSet::new();
    // Ports that the service lacks count too.
    let served: BTreeSet<_> =
        slices.iter().flat_map(|slice| &slice.ports).map(|port| (&port.name, port.protocol)).collect();
    for (name, protocol) in served {
        let endpoints = endpoints(name, protocol, slices).into_iter();
        ready.extend(
            endpoints.filter(|(_, each)| each.ready && each.node == place.node).map(|(address, _)| address.ip()),
        );
    }
    Some(HealthCheck { port, local_endpoints: ready.len() })
}
