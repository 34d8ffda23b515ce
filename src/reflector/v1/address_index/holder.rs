//! Reads from a pod, a service or a node which addresses it shows, and what their keys say about it.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::IpAddr;

use prost::Message;
use smallvec::SmallVec;

use crate::labels;
use crate::messages::v1::address::Kind;
use crate::messages::v1::{Address, Metadata};
use crate::reflector::fields::part;
use crate::reflector::v1::address_owners::Evidence;
use crate::reflector::v1::addresses::parse_address;
use crate::reflector::v1::kinds::{convert_node, convert_pod};
use crate::reflector::v1::values::cluster_ips;
use crate::source::slim;

const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";
/// Anyone who can create a service chooses its external IPs, and every agent keeps each of them.
const MAX_EXTERNAL: usize = 64;
/// Kubernetes does not check an owner reference, and no real object has a longer name.
const MAX_NAME_BYTES: usize = 253;

/// A holder is an object that shows some addresses. Another object may show them too.
#[derive(PartialEq)]
pub struct Holder {
    pub addresses: SmallVec<[IpAddr; 1]>,
    pub external: Box<[IpAddr]>,
    /// Only a pod has this.
    pub evidence: Option<Evidence>,
    /// This is an `Address`, which is encoded to save memory. A pod's lacks the zone.
    facts: Box<[u8]>,
}

impl Holder {
    /// Returns `None` for a pod with no address of its own.
    pub fn of_pod(source: &slim::Pod, labels: &[String]) -> Option<Self> {
        let metadata = part(&source.metadata);
        let pod = convert_pod(source, Metadata::default());
        let addresses = SmallVec::from_iter(pod.ip_addrs());
        if pod.host_network || addresses.is_empty() {
            return None;
        }
        let evidence = Evidence::of(source);
        let common = facts(Kind::Pod, &metadata, labels);
        let started = source.status.as_ref().and_then(|status| status.start_time).map(|time| time.seconds);
        let (workload_kind, workload_name) = workload(&metadata).unwrap_or_default();
        let facts = Address {
            node: pod.node,
            workload_kind: workload_kind.to_owned(),
            workload_name: workload_name.to_owned(),
            service_account: pod.service_account,
            since_unix: evidence.up_since().or(started).unwrap_or(common.since_unix),
            since_is_exact: evidence.up_since().is_some(),
            ..common
        };
        Some(Self { addresses, external: Box::default(), evidence: Some(evidence), facts: encode(&facts) })
    }

    pub fn of_service(source: &slim::Service, labels: &[String], lost: &mut Vec<Cow<'static, str>>) -> Self {
        let (spec, status) = (part(&source.spec), part(&source.status));
        let balancer = part(&status.load_balancer);
        let addresses = cluster_ips(&spec);
        let texts = balancer.ingress.iter().map(|ingress| &ingress.ip).chain(&spec.external_ips);
        let mut seen = BTreeSet::from_iter(addresses.clone());
        let mut external = texts.filter_map(|text| parse_address(text)).filter(|each| seen.insert(*each));
        let kept = external.by_ref().take(MAX_EXTERNAL).collect();
        if external.next().is_some() {
            lost.push(format!("only its first {MAX_EXTERNAL} external addresses have keys").into());
        }
        let facts = encode(&facts(Kind::Service, &part(&source.metadata), labels));
        Self { addresses: addresses.into(), external: kept, evidence: None, facts }
    }

    pub fn of_node(source: &slim::Node, labels: &[String]) -> Self {
        let metadata = part(&source.metadata);
        let addresses = BTreeSet::from_iter(convert_node(source, Metadata::default()).ip_addrs());
        let zone = metadata.labels.get(labels::ZONE).cloned().unwrap_or_default();
        let facts = Address { node: metadata.name.clone(), zone, ..facts(Kind::Node, &metadata, labels) };
        Self {
            addresses: addresses.into_iter().collect(),
            external: Box::default(),
            evidence: None,
            facts: encode(&facts),
        }
    }

    pub fn all_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().chain(&self.external).copied()
    }

    pub fn facts(&self) -> Address {
        Address::decode(&*self.facts).expect("this file encoded it")
    }
}

fn encode(facts: &Address) -> Box<[u8]> {
    facts.encode_to_vec().into()
}

fn facts(kind: Kind, metadata: &slim::Metadata, labels: &[String]) -> Address {
    let label = |key: &String| Some((key.clone(), metadata.labels.get(key)?.clone()));
    Address {
        kind: kind.into(),
        namespace: metadata.namespace.clone(),
        name: metadata.name.clone(),
        uid: metadata.uid.clone(),
        labels: labels.iter().filter_map(label).collect(),
        since_unix: part(&metadata.creation_timestamp).seconds,
        ..Address::default()
    }
}

/// Returns the kind and the name of a pod's controller. A Deployment names each of its ReplicaSets after itself and the
/// hash that it puts on their pods.
fn workload(pod: &slim::Metadata) -> Option<(&str, &str)> {
    let owner = pod.owner_references.iter().find(|owner| owner.controller)?;
    let hash = pod.labels.get(TEMPLATE_HASH_LABEL).filter(|_| owner.kind == "ReplicaSet");
    let deployment = hash.and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-'));
    let (kind, name) = deployment.map_or((&*owner.kind, &*owner.name), |name| ("Deployment", name));
    (kind.len().max(name.len()) <= MAX_NAME_BYTES).then_some((kind, name))
}
