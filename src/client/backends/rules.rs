//! Applies kube-proxy's rules to one service on one node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::frontend::{Backend, Frontend, FrontendKind, HealthCheck, Refusal};
use crate::client::accessors::addresses;
use crate::keyspace::object_id;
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

/// These are the same back ends in both forms that a front end has.
#[derive(Default)]
struct Choice {
    addresses: Arc<[SocketAddr]>,
    details: Arc<[Backend]>,
}

/// Returns the front ends of a service. `id` is the service's `namespace/name`. Without a node, topology hints and the
/// traffic policy `Local` have no meaning.
pub fn frontends(
    id: &str,
    service: &Service,
    slices: &[&EndpointSlice],
    local_node: Option<&LocalNode>,
) -> Vec<Frontend> {
    let mut all = BTreeMap::new();
    if is_hidden(&service.metadata) || service.r#type() == Type::ExternalName {
        return Vec::new();
    }
    for cluster_ip in service.cluster_ip_addrs() {
        let family = family_of(cluster_ip);
        let address_type = if cluster_ip.is_ipv4() { AddressType::Ipv4 } else { AddressType::Ipv6 };
        let is_seen = |slice: &&EndpointSlice| slice.address_type() == address_type && !is_hidden(&slice.metadata);
        let slices: Vec<_> = slices.iter().copied().filter(is_seen).collect();
        let health_check = local_node.and_then(|local_node| health_check(service, &slices, local_node));

        for port in service.ports.iter().filter(|port| port.protocol() != Protocol::Unrecognized) {
            let endpoints = endpoints(&port.name, port.protocol, &slices);
            let anywhere = cluster_wide(&endpoints, local_node);
            let local = local_node.map(|local_node| on_node(&endpoints, local_node));
            for (kind, address, number) in port_addresses(service, port, cluster_ip) {
                let policy = match kind {
                    FrontendKind::ClusterIp => service.internal_traffic_policy(),
                    _ => service.external_traffic_policy(),
                };
                let local = local.as_ref().filter(|_| policy == TrafficPolicy::Local);
                let chosen = local.unwrap_or(&anywhere);
                let internal = if kind == FrontendKind::ClusterIp { chosen } else { &anywhere };
                let refusal = if anywhere.addresses.is_empty() { Refusal::Reject } else { Refusal::Drop };
                let frontend = Frontend {
                    service: id.to_owned(),
                    port_name: port.name.clone(),
                    kind,
                    family,
                    address,
                    protocol: port.protocol(),
                    port: number,
                    backends: chosen.addresses.clone(),
                    internal_backends: internal.addresses.clone(),
                    backend_details: chosen.details.clone(),
                    internal_backend_details: internal.details.clone(),
                    refusal: chosen.addresses.is_empty().then_some(refusal),
                    is_local: local.is_some(),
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
fn cluster_wide(endpoints: &EndpointsByAddress, local_node: Option<&LocalNode>) -> Choice {
    let hinted = |hints: fn(&Endpoint) -> &[String], name: &String| {
        let all_have_hints = endpoints.values().all(|endpoint| !endpoint.ready || !hints(endpoint).is_empty());
        choose(endpoints, |endpoint| all_have_hints && endpoint.ready && hints(endpoint).contains(name))
    };
    local_node
        .and_then(|local_node| hinted(|endpoint| &endpoint.for_nodes, &local_node.node))
        .or_else(|| hinted(|endpoint| &endpoint.for_zones, &local_node?.zone))
        .or_else(|| choose(endpoints, |endpoint| endpoint.ready))
        .or_else(|| choose(endpoints, is_draining))
        .unwrap_or_default()
}

fn on_node(endpoints: &EndpointsByAddress, local_node: &LocalNode) -> Choice {
    choose(endpoints, |endpoint| endpoint.node == local_node.node && endpoint.ready)
        .or_else(|| choose(endpoints, |endpoint| endpoint.node == local_node.node && is_draining(endpoint)))
        .unwrap_or_default()
}

fn is_draining(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}

/// Returns `None` if no endpoint is chosen.
fn choose(endpoints: &EndpointsByAddress, is_chosen: impl Fn(&Endpoint) -> bool) -> Option<Choice> {
    let chosen = endpoints.iter().filter(|(_, endpoint)| is_chosen(endpoint));
    let details: Arc<[_]> = chosen.map(|(address, endpoint)| describe(*address, endpoint)).collect();
    (!details.is_empty()).then(|| Choice { addresses: details.iter().map(|each| each.address).collect(), details })
}

fn describe(address: SocketAddr, endpoint: &Endpoint) -> Backend {
    let pod = endpoint.target.as_ref().filter(|target| target.kind == "Pod");
    Backend {
        address,
        pod: pod.map(|pod| object_id(&pod.namespace, &pod.name)).unwrap_or_default(),
        node: endpoint.node.clone(),
        zone: endpoint.zone.clone(),
        is_draining: !endpoint.ready,
    }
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
