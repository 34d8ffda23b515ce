//! What a load balancer must program.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use crate::messages::v1::Protocol;
use crate::messages::v1::service::IpFamily;

/// One address and port that a service is reached on, and where one node sends its traffic.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Frontend {
    /// `namespace/name`.
    pub service: String,
    /// Empty for a service's one unnamed port.
    pub port_name: String,
    pub kind: FrontendKind,
    pub family: IpFamily,
    /// `None` for a node port, which is open on the node's own addresses of that family.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
    /// In order. For all but a cluster IP, these are for traffic from outside the cluster.
    pub backends: Arc<[SocketAddr]>,
    /// For traffic from pods and from the node itself, which the external traffic policy does not confine.
    pub internal_backends: Arc<[SocketAddr]>,
    /// The traffic policy is Local: `backends` are on this node, and the client's address is kept.
    pub is_local: bool,
    /// For how long a client keeps its back end.
    pub affinity: Option<Duration>,
    /// The clients that a load balancer's address admits. Empty for all.
    pub source_ranges: Vec<IpNet>,
    /// The same for all of a service's front ends of one family.
    pub health_check: Option<HealthCheck>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    ExternalIp,
    LoadBalancer,
}

/// Where a load balancer outside the cluster asks whether to send a service's traffic to this node.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct HealthCheck {
    pub port: u16,
    /// The service's ready addresses of this family on this node. With none, the check should fail.
    pub local_endpoints: usize,
}

impl Frontend {
    /// No two front ends of a service have the same.
    pub(super) fn identity(&self) -> (Option<IpAddr>, IpFamily, Protocol, u16) {
        (self.address, self.family, self.protocol, self.port)
    }
}

/// Such as `10.96.0.7:80/TCP`. A node port has the unspecified address of its family.
impl fmt::Display for Frontend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let any = if self.family == IpFamily::Ipv4 { IpAddr::from([0; 4]) } else { IpAddr::from([0u8; 16]) };
        write!(out, "{}/{}", SocketAddr::new(self.address.unwrap_or(any), self.port), self.protocol.short_name())
    }
}
