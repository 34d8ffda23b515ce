use super::{all_or_first, is_ready, pick, reflector};
use crate::config::Settings;
use crate::messages::v1::node::{Address, Taint, address::Type, taint::Effect};
use crate::messages::v1::{Metadata, Namespace, Node, ServiceCidr};
use crate::reflector::{Reflector, part};
use crate::source::slim;

pub fn namespaces(settings: &Settings) -> Reflector {
    let namespace = |_: &slim::Namespace, metadata| Namespace { metadata: Some(metadata) };
    reflector(settings, namespace, &[("LABELS", "metadata.labels")])
}

pub fn nodes(settings: &Settings) -> Reflector {
    reflector(settings, node, &[("READY", "ready"), ("POD-CIDRS", "podCidrs"), ("ADDRESSES", "addresses.address")])
}

pub fn service_cidrs(settings: &Settings) -> Reflector {
    let service_cidr = |range: &slim::ServiceCidr, metadata| ServiceCidr {
        metadata: Some(metadata),
        cidrs: part(&range.spec).cidrs.clone(),
        ready: is_ready(&part(&range.status).conditions),
    };
    reflector(settings, service_cidr, &[("READY", "ready"), ("CIDRS", "cidrs")])
}

fn node(node: &slim::Node, metadata: Metadata) -> Node {
    let (spec, status) = (part(&node.spec).into_owned(), part(&node.status));
    Node {
        metadata: Some(metadata),
        pod_cidrs: all_or_first(spec.pod_cidrs, &spec.pod_cidr),
        addresses: status.addresses.iter().map(address).collect(),
        taints: spec.taints.into_iter().map(taint).collect(),
        unschedulable: spec.unschedulable,
        ready: is_ready(&status.conditions),
        provider_id: spec.provider_id,
    }
}

fn address(address: &slim::node::Address) -> Address {
    let types = [
        ("Hostname", Type::Hostname),
        ("InternalIP", Type::InternalIp),
        ("ExternalIP", Type::ExternalIp),
        ("InternalDNS", Type::InternalDns),
        ("ExternalDNS", Type::ExternalDns),
    ];
    Address { r#type: pick(&address.r#type, &types), address: address.address.clone() }
}

fn taint(taint: slim::node::Taint) -> Taint {
    let effects = [
        ("NoSchedule", Effect::NoSchedule),
        ("PreferNoSchedule", Effect::PreferNoSchedule),
        ("NoExecute", Effect::NoExecute),
    ];
    Taint { key: taint.key, value: taint.value, effect: pick(&taint.effect, &effects) }
}
