//! Converts the values that several kinds have in common.

use std::net::IpAddr;

use super::addresses::parse_address;
use crate::messages::v1::{EndpointPort, Protocol, Target};
use crate::source::slim;

/// Returns the enum value for a string from Kubernetes. An unknown string becomes 0, which is UNRECOGNIZED.
pub fn pick<E: Copy + Into<i32>>(text: &str, known: &[(&str, E)]) -> i32 {
    known.iter().find(|(name, _)| *name == text).map_or(0, |(_, value)| (*value).into())
}

pub fn protocol(text: &str) -> i32 {
    pick(text, &[("", Protocol::Tcp), ("TCP", Protocol::Tcp), ("UDP", Protocol::Udp), ("SCTP", Protocol::Sctp)])
}

pub fn is_ready(conditions: &[slim::Condition]) -> bool {
    conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True")
}

/// Returns the dual-stack list `all` in canonical form. If that list is empty, the older single field `first` is used
/// instead.
pub fn all_or_first<'a>(
    all: impl IntoIterator<Item = &'a String>,
    first: &'a String,
    canonical: fn(&'a String) -> String,
) -> Vec<String> {
    let all: Vec<_> = all.into_iter().map(canonical).collect();
    if all.is_empty() && !first.is_empty() { vec![canonical(first)] } else { all }
}

/// A headless service has none.
pub fn cluster_ips(spec: &slim::service::Spec) -> Vec<IpAddr> {
    let all = all_or_first(&spec.cluster_ips, &spec.cluster_ip, String::clone);
    all.iter().filter_map(|text| parse_address(text)).collect()
}

pub fn endpoint_port(name: String, protocol_name: &str, number: Option<i32>, app_protocol: String) -> EndpointPort {
    EndpointPort { name, protocol: protocol(protocol_name), port: number.map(|number| number as u32), app_protocol }
}

pub fn target(target: slim::ObjectReference) -> Target {
    Target { kind: target.kind, namespace: target.namespace, name: target.name, uid: target.uid }
}
