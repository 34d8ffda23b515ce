//! Converts Services to the v1 schema.

use crate::config::Settings;
use crate::messages::v1::service::{
    Ingress, IpFamily, Port, SessionAffinity, TrafficDistribution, TrafficPolicy, Type, ingress::IpMode, port::Target,
};
use crate::messages::v1::{Metadata, Service};
use crate::reflector::definition::Reflector;
use crate::reflector::fields::{affinity_seconds, part};
use crate::reflector::v1::addresses::{cidr, ip};
use crate::reflector::v1::define::{LABELS, reflector};
use crate::reflector::v1::values::{all_or_first, pick, protocol};
use crate::source::{BuiltIn, slim};

const TYPES: &[(&str, Type)] = &[
    ("", Type::ClusterIp),
    ("ClusterIP", Type::ClusterIp),
    ("NodePort", Type::NodePort),
    ("LoadBalancer", Type::LoadBalancer),
    ("ExternalName", Type::ExternalName),
];
const FAMILIES: &[(&str, IpFamily)] = &[("IPv4", IpFamily::Ipv4), ("IPv6", IpFamily::Ipv6)];
const POLICIES: &[(&str, TrafficPolicy)] =
    &[("", TrafficPolicy::Cluster), ("Cluster", TrafficPolicy::Cluster), ("Local", TrafficPolicy::Local)];
const DISTRIBUTIONS: &[(&str, TrafficDistribution)] = &[
    ("", TrafficDistribution::NoPreference),
    ("PreferClose", TrafficDistribution::PreferSameZone),
    ("PreferSameZone", TrafficDistribution::PreferSameZone),
    ("PreferSameNode", TrafficDistribution::PreferSameNode),
];
const AFFINITIES: &[(&str, SessionAffinity)] =
    &[("", SessionAffinity::None), ("None", SessionAffinity::None), ("ClientIP", SessionAffinity::ClientIp)];

impl_slim!(slim::Service, BuiltIn::namespaced::<Self>("", "services", &["service", "svc"]));

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let columns = &[("TYPE", "type"), ("CLUSTER-IPS", "clusterIps"), ("PORTS", "ports.port")];
    let wide = &[("NODE-PORTS", "ports.nodePort"), ("EXTERNAL-IPS", "externalIps"), LABELS];
    vec![reflector(settings, service, columns).on_by_default().with_wide_columns(wide)]
}

fn service(service: &slim::Service, metadata: Metadata) -> Service {
    let spec = part(&service.spec).into_owned();
    let status = part(&service.status);
    let headless = spec.cluster_ip == "None";
    Service {
        metadata: Some(metadata),
        r#type: pick(&spec.r#type, TYPES),
        session_affinity: pick(&spec.session_affinity, AFFINITIES),
        session_affinity_seconds: affinity_seconds(&spec),
        cluster_ips: if headless { Vec::new() } else { all_or_first(&spec.cluster_ips, &spec.cluster_ip, ip) },
        headless,
        ip_families: spec.ip_families.iter().map(|family| pick(family, FAMILIES)).collect(),
        ports: spec.ports.into_iter().map(port).collect(),
        selector: spec.selector,
        external_name: spec.external_name,
        external_ips: spec.external_ips.iter().map(ip).collect(),
        internal_traffic_policy: pick(&spec.internal_traffic_policy, POLICIES),
        external_traffic_policy: pick(&spec.external_traffic_policy, POLICIES),
        traffic_distribution: pick(&spec.traffic_distribution, DISTRIBUTIONS),
        health_check_node_port: spec.health_check_node_port as u32,
        load_balancer_ingress: part(&status.load_balancer).ingress.iter().map(ingress).collect(),
        load_balancer_source_ranges: spec.load_balancer_source_ranges.iter().map(cidr).collect(),
        load_balancer_class: spec.load_balancer_class,
        publish_not_ready_addresses: spec.publish_not_ready_addresses,
    }
}

fn port(port: slim::service::Port) -> Port {
    let target = port.target_port.map(|target| match target.name() {
        Some(name) => Target::TargetPortName(name.clone()),
        None => Target::TargetPort(target.int_val as u32),
    });
    Port {
        name: port.name,
        protocol: protocol(&port.protocol),
        port: port.port as u32,
        target,
        node_port: port.node_port as u32,
        app_protocol: port.app_protocol,
    }
}

fn ingress(ingress: &slim::service::Ingress) -> Ingress {
    let unset = if ingress.ip.is_empty() { IpMode::None } else { IpMode::Vip };
    let ip_mode = pick(&ingress.ip_mode, &[("", unset), ("VIP", IpMode::Vip), ("Proxy", IpMode::Proxy)]);
    Ingress { ip: ip(&ingress.ip), hostname: ingress.hostname.clone(), ip_mode }
}
