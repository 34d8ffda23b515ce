package ksr

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"example.com/ksr/ksrv1"
)

// A Frontend is one address and port of a service, with the back ends to which one node sends its traffic. Front ends
// share their Go slices, so do not modify or sort those slices.
type Frontend struct {
	// Service is "namespace/name".
	Service, PortName string
	Kind              FrontendKind
	// For a node port, Addr has the unspecified address of its family.
	Addr     netip.AddrPort
	Protocol ksrv1.Protocol
	// Backends are sorted. Unless the front end is a cluster IP, they are for traffic from outside the cluster.
	Backends []netip.AddrPort
	// InternalBackends are for traffic from pods and from the node itself, which the external traffic policy does not
	// restrict.
	InternalBackends []netip.AddrPort
	// Local says that the traffic policy is Local, so Backends are on this node.
	Local bool
	// Affinity is how long a client keeps its back end, or 0 without session affinity.
	Affinity time.Duration
	// SourceRanges are the clients that a load balancer's address admits. An empty list admits all clients.
	SourceRanges []netip.Prefix
	// HealthCheckPort is the port on which a load balancer asks whether this node has endpoints, or 0. If the port is
	// set, LocalEndpoints counts the service's ready addresses of this family on this node.
	HealthCheckPort uint16
	LocalEndpoints  int
	// These have the same back ends as Backends and InternalBackends, in the same order.
	BackendDetails, InternalBackendDetails []Backend
	// If Backends is empty, Refusal says what to do with the traffic. If InternalBackends is empty, it applies there too.
	Refusal Refusal
}

// A Backend is what an endpoint slice says about a back end. A text is empty where the slice does not say.
type Backend struct {
	Addr netip.AddrPort
	// Pod is "namespace/name".
	Pod, Node, Zone string
	// Draining says that the back end is terminating, and was chosen only because none is ready. Another cluster may be a
	// better choice.
	Draining bool
}

// A Refusal says how kube-proxy refuses traffic that has no back end. It is empty if there are back ends.
type Refusal string

const (
	// Reject means that the service has no back end on any node, so the client should fail at once.
	Reject Refusal = "Reject"
	// Drop means that the traffic policy is Local, and only other nodes have back ends. The client's next try may reach
	// one of them.
	Drop Refusal = "Drop"
)

// A FrontendKind is a way to reach a service.
type FrontendKind string

// These are the kinds of front end.
const (
	ClusterIP    FrontendKind = "ClusterIP"
	NodePort     FrontendKind = "NodePort"
	ExternalIP   FrontendKind = "ExternalIP"
	LoadBalancer FrontendKind = "LoadBalancer"
)

// String returns a text such as "10.96.0.7:80/TCP".
func (f *Frontend) String() string {
	return fmt.Sprintf("%v/%s", f.Addr, strings.TrimPrefix(f.Protocol.String(), "PROTOCOL_"))
}

type identity struct {
	addr     netip.AddrPort
	protocol ksrv1.Protocol
}

func (f *Frontend) identity() identity { return identity{f.Addr, f.Protocol} }
