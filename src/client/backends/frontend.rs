//! The types that describe what a load balancer must program.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use crate::messages::v1::Protocol;
use crate::messages::v1::service::IpFamily;

/// A front end is one address and port of a service, with the back ends to which one node sends its traffic.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Frontend {
    /// The service is named as `namespace/name`.
    pub service: String,
    /// The name is empty if the service has a single, unnamed port.
    pub port_name: String,
    pub kind: FrontendKind,
    pub family: IpFamily,
    /// The address is `None` for a node port, which is open on the node's own addresses of this family.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
    /// The back ends are sorted. Unless the front end is a cluster IP, they are for traffic from outside the cluster.
    pub backends: Arc<[SocketAddr]>,
    /// These back ends are for traffic from pods and from the node itself, which the external traffic policy does not
    /// restrict.
    pub internal_backends: Arc<[SocketAddr]>,
    /// These have the same back ends as `backends` and `internal_backends`, in the same order.
    pub backend_details: Arc<[Backend]>,
    pub internal_backend_details: Arc<[Backend]>,
    /// If `backends` is empty, this says what to do with the traffic. If `internal_backends` is empty, it applies there
    /// too.
    pub refusal: Option<Refusal>,
    /// If this is true, the traffic policy is `Local`: `backends` are on this node, and the client's source address is
    /// preserved.
    pub is_local: bool,
    /// With session affinity, a client keeps its back end for this long.
    pub affinity: Option<Duration>,
    /// A load balancer's address admits only clients in these ranges. An empty list admits all clients.
    pub source_ranges: Vec<IpNet>,
    /// All of a service's front ends of one family have the same health check.
    pub health_check: Option<HealthCheck>,
}

/// This is what an endpoint slice says about a back end. A text is empty where the slice does not say.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Backend {
    pub address: SocketAddr,
    /// The pod is named as `namespace/name`.
    pub pod: String,
    pub node: String,
    pub zone: String,
    /// The back end is terminating, and was chosen only because none is ready. Another cluster may be a better choice.
    pub is_draining: bool,
}

/// This says how kube-proxy refuses traffic that has no back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The service has no back end on any node, so the client should fail at once.
    Reject,
    /// The traffic policy is `Local`, and only other nodes have back ends. The client's next try may reach one of them.
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    ExternalIp,
    LoadBalancer,
}

/// An external load balancer uses this check to decide whether to send a service's traffic to this node.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct HealthCheck {
    pub port: u16,
    /// This counts the service's ready addresses of this family on this node. The check should fail if it is 0.
    pub local_endpoints: usize,
}

impl Frontend {
    /// Returns the fields that distinguish this front end from the service's other front ends.
    pub(super) fn identity(&self) -> (Option<IpAddr>, IpFamily, Protocol, u16) {
        (self.address, self.family, self.protocol, self.port)
    }
}

/// Writes a text such as `10.96.0.7:80/TCP`. A node port is shown with the unspecified address of its family.
impl fmt::Display for Frontend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let any = if self.family == IpFamily::Ipv4 { IpAddr::from([0; 4]) } else { IpAddr::from([0u8; 16]) };
        write!(out, "{}/{}", SocketAddr::new(self.address.unwrap_or(any), self.port), self.protocol.short_name())
    }
}
