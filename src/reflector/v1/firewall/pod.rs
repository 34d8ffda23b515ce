//! Extracts the fields of a pod that the firewall keeps.

use std::net::IpAddr;
use std::rc::Rc;

use super::selection::Labels;
use crate::messages::v1::Metadata;
use crate::messages::v1::firewall_entry::NamedPort;
use crate::reflector::fields::part;
use crate::reflector::v1::address_owners::Evidence;
use crate::reflector::v1::kinds::convert_pod;
use crate::source::slim;

pub struct Pod {
    pub id: Rc<str>,
    pub uid: String,
    pub node: String,
    pub labels: Labels,
    /// The pod's status reports these addresses, but another pod may have them.
    pub addresses: Box<[IpAddr]>,
    pub ports: Box<[NamedPort]>,
    pub evidence: Evidence,
}

impl Pod {
    /// Returns `None` for a pod on the host network, which policies neither protect nor select.
    pub fn new(id: &Rc<str>, source: &slim::Pod) -> Option<Self> {
        let metadata = part(&source.metadata);
        let pod = convert_pod(source, Metadata::default());
        let named = pod.ports.iter().filter(|port| !port.name.is_empty());
        let ports = named.map(|port| NamedPort { name: port.name.clone(), protocol: port.protocol, number: port.port });
        (!pod.host_network).then(|| Self {
            id: id.clone(),
            uid: metadata.uid.clone(),
            node: pod.node.clone(),
            labels: Labels::new(metadata.labels.iter().map(|(key, value)| (&**key, &**value))),
            addresses: pod.ip_addrs().collect(),
            ports: ports.collect(),
            evidence: Evidence::of(source),
        })
    }
}
