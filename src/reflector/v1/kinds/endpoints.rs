//! Converts Endpoints to the v1 schema.

use crate::config::Settings;
use crate::messages::v1::Endpoints;
use crate::messages::v1::endpoints::{Address, Subset};
use crate::reflector::definition::Reflector;
use crate::reflector::v1::addresses::ip;
use crate::reflector::v1::define::{LABELS, reflector};
use crate::reflector::v1::values::{endpoint_port, target};
use crate::source::{BuiltIn, slim};

impl_slim!(slim::Endpoints, BuiltIn::namespaced::<Self>("", "endpoints", &["ep"]));

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let endpoints = |endpoints: &slim::Endpoints, metadata| Endpoints {
        metadata: Some(metadata),
        subsets: endpoints.subsets.iter().cloned().map(subset).collect(),
    };
    let columns = &[
        ("PORTS", "subsets.ports.port"),
        ("READY", "subsets.addresses.?ready.ip"),
        ("NOT-READY", "subsets.addresses.!ready.ip"),
    ];
    vec![reflector(settings, endpoints, columns).with_wide_columns(&[("NODE", "subsets.addresses.node"), LABELS])]
}

fn subset(subset: slim::endpoints::Subset) -> Subset {
    let ready = subset.addresses.into_iter().map(|each| address(each, true));
    let not_ready = subset.not_ready_addresses.into_iter().map(|each| address(each, false));
    let ports = subset
        .ports
        .into_iter()
        .map(|each| endpoint_port(each.name, &each.protocol, Some(each.port), each.app_protocol));
    Subset { addresses: ready.chain(not_ready).collect(), ports: ports.collect() }
}

fn address(address: slim::endpoints::Address, ready: bool) -> Address {
    let target = address.target_ref.map(target);
    Address { ip: ip(address.ip), ready, hostname: address.hostname, node: address.node_name, target }
}
