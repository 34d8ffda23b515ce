//! Converts Pods to the v1 schema, and stores them by name and optionally by node.

use crate::config::Settings;
use crate::keyspace::{Layout, PODS_BY_NODE};
use crate::messages::v1::pod::{Phase, Port};
use crate::messages::v1::{Metadata, Pod};
use crate::reflector::definition::{Columns, Reflector};
use crate::reflector::fields::part;
use crate::reflector::v1::addresses::ip;
use crate::reflector::v1::define::{LABELS, reflector, with_keys};
use crate::reflector::v1::values::{all_or_first, is_ready, pick, protocol};
use crate::source::{BuiltIn, slim};

const COLUMNS: Columns = &[("READY", "ready"), ("PHASE", "phase"), ("IPS", "ips"), ("NODE", "node")];

impl_slim!(slim::Pod, BuiltIn::namespaced::<Self>("", "pods", &["pod", "po"]));

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let key = |pod: &slim::Pod| {
        let node = &part(&pod.spec).node_name;
        let metadata = part(&pod.metadata);
        (!node.is_empty())
            .then(|| Layout::key_by_node(node, &metadata.namespace, &metadata.name))
            .ok_or("it is on no node yet")
    };
    let by_node = with_keys(settings, PODS_BY_NODE, Layout::ByNode, key, pod, COLUMNS);
    let wide = &[("HOST-IPS", "hostIps"), ("PORTS", "ports.port"), LABELS];
    vec![reflector(settings, pod, COLUMNS).on_by_default().with_wide_columns(wide), by_node.with_wide_columns(wide)]
}

pub fn pod(pod: &slim::Pod, metadata: Metadata) -> Pod {
    let spec = part(&pod.spec);
    let status = part(&pod.status);
    let phases = [
        ("", Phase::Pending),
        ("Pending", Phase::Pending),
        ("Running", Phase::Running),
        ("Succeeded", Phase::Succeeded),
        ("Failed", Phase::Failed),
        ("Unknown", Phase::Unknown),
    ];
    let addresses = |all: &[slim::pod::Address], first| all_or_first(all.iter().map(|each| &each.ip), first, ip);
    let mut message = Pod {
        metadata: Some(metadata),
        node: spec.node_name.clone(),
        host_ips: addresses(&status.host_ips, &status.host_ip),
        host_network: spec.host_network,
        service_account: spec.service_account_name.clone(),
        phase: pick(&status.phase, &phases),
        hostname: spec.hostname.clone(),
        subdomain: spec.subdomain.clone(),
        ..Pod::default()
    };
    if !matches!(message.phase(), Phase::Succeeded | Phase::Failed) {
        let sidecars = spec.init_containers.iter().filter(|container| container.restart_policy == "Always");
        message.ips = addresses(&status.pod_ips, &status.pod_ip);
        message.ready = is_ready(&status.conditions);
        message.ports = spec.containers.iter().chain(sidecars).flat_map(ports).collect();
    }
    message
}

fn ports(container: &slim::pod::Container) -> impl Iterator<Item = Port> {
    container.ports.iter().map(|port| Port {
        name: port.name.clone(),
        protocol: protocol(&port.protocol),
        port: port.container_port as u32,
        host_port: port.host_port as u32,
        host_ip: ip(&port.host_ip),
        container: container.name.clone(),
    })
}
