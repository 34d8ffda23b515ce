//! Converts Nodes to the v1 schema.

use crate::config::Settings;
use crate::messages::v1::node::{Address, Taint, address::Type, taint::Effect};
use crate::messages::v1::{Metadata, Node};
use crate::reflector::definition::Reflector;
use crate::reflector::fields::part;
use crate::reflector::v1::addresses::{cidr, ip};
use crate::reflector::v1::define::reflector;
use crate::reflector::v1::values::{all_or_first, is_ready, pick};
use crate::source::{BuiltIn, slim};

impl_slim!(slim::Node, BuiltIn::cluster_scoped::<Self>("", "nodes", &["node", "no"]));

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let columns = &[("READY", "ready"), ("POD-CIDRS", "podCidrs"), ("ADDRESSES", "addresses.address")];
    vec![reflector(settings, node, columns).on_by_default()]
}

pub fn node(node: &slim::Node, metadata: Metadata) -> Node {
    let spec = part(&node.spec).into_owned();
    let status = part(&node.status);
    Node {
        metadata: Some(metadata),
        pod_cidrs: all_or_first(&spec.pod_cidrs, &spec.pod_cidr, cidr),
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
    let text = if address.r#type.ends_with("IP") { ip(&address.address) } else { address.address.clone() };
    Address { r#type: pick(&address.r#type, &types), address: text }
}

fn taint(taint: slim::node::Taint) -> Taint {
    let effects = [
        ("NoSchedule", Effect::NoSchedule),
        ("PreferNoSchedule", Effect::PreferNoSchedule),
        ("NoExecute", Effect::NoExecute),
    ];
    Taint { key: taint.key, value: taint.value, effect: pick(&taint.effect, &effects) }
}
