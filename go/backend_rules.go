package ksr

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"example.com/ksr/ksrv1"
)

// A localNode is the node for which the back ends are chosen. If it is nil, topology hints and the traffic policy Local
// have no meaning.
type localNode struct{ node, zone string }

type (
	endpoint  = ksrv1.EndpointSlice_Endpoint
	endpoints = map[netip.AddrPort]*endpoint
)

func (n *localNode) frontends(name string, service *ksrv1.Service, all []*ksrv1.EndpointSlice) (frontends []*Frontend) {
	if service == nil || isHidden(service.Metadata) || service.Type == ksrv1.Service_TYPE_EXTERNAL_NAME {
		return nil
	}
	seen := map[identity]bool{}
	for _, clusterIP := range Addrs(service.ClusterIps) {
		family := ksrv1.EndpointSlice_ADDRESS_TYPE_IPV6
		if clusterIP.Is4() {
			family = ksrv1.EndpointSlice_ADDRESS_TYPE_IPV4
		}
		visible := slices.DeleteFunc(slices.Clone(all), func(slice *ksrv1.EndpointSlice) bool {
			return slice.AddressType != family || isHidden(slice.Metadata)
		})
		common := Frontend{Service: name}
		if service.SessionAffinity == ksrv1.Service_SESSION_AFFINITY_CLIENT_IP {
			common.Affinity = time.Duration(service.SessionAffinitySeconds) * time.Second
		}
		isLocal := n != nil && service.ExternalTrafficPolicy == ksrv1.Service_TRAFFIC_POLICY_LOCAL
		if service.Type == ksrv1.Service_TYPE_LOAD_BALANCER && isLocal && isPort(service.HealthCheckNodePort) {
			common.HealthCheckPort = uint16(service.HealthCheckNodePort)
			common.LocalEndpoints = n.countLocal(visible)
		}
		for _, port := range service.Ports {
			found := endpointsOf(visible, port.Name, port.Protocol)
			anywhere := n.clusterWide(found)
			var local choice
			if n != nil {
				local = n.onNode(found)
			}
			for _, address := range portAddresses(service, port, clusterIP) {
				f := common
				f.PortName = port.Name
				f.Protocol = port.Protocol
				f.Kind = address.kind
				f.Addr = address.addr
				f.Local = isLocal
				if f.Kind == ClusterIP {
					f.Local = n != nil && service.InternalTrafficPolicy == ksrv1.Service_TRAFFIC_POLICY_LOCAL
				} else if f.Kind == LoadBalancer {
					f.SourceRanges = sourceRanges(service, clusterIP)
				}
				f.setBackends(anywhere, local)
				if knownProtocol(f.Protocol) && !seen[f.identity()] {
					seen[f.identity()] = true
					frontends = append(frontends, &f)
				}
			}
		}
	}
	return frontends
}

func (f *Frontend) setBackends(anywhere, local choice) {
	chosen, internal := anywhere, anywhere
	if f.Local {
		chosen = local
	}
	if f.Kind == ClusterIP {
		internal = chosen
	}
	f.Backends, f.BackendDetails = chosen.addrs, chosen.details
	f.InternalBackends, f.InternalBackendDetails = internal.addrs, internal.details
	if len(anywhere.addrs) == 0 {
		f.Refusal = Reject
	} else if len(chosen.addrs) == 0 {
		f.Refusal = Drop
	}
}

// isHidden reports whether kube-proxy ignores a service or a slice.
func isHidden(metadata *ksrv1.Metadata) bool {
	_, hasOtherProxy := metadata.GetLabels()["service.kubernetes.io/service-proxy-name"]
	_, isHeadless := metadata.GetLabels()["service.kubernetes.io/headless"]
	return hasOtherProxy || isHeadless
}

func isPort(number uint32) bool { return 0 < number && number <= 65535 }

type portAddress struct {
	kind FrontendKind
	addr netip.AddrPort
}

// portAddresses returns the addresses at which one service port is reachable in the family of clusterIP. If an address
// is listed twice, the caller uses the first entry. Load-balancer addresses therefore come before external IPs, so that
// their source ranges apply.
func portAddresses(service *ksrv1.Service, port *ksrv1.Service_Port, clusterIP netip.Addr) (all []portAddress) {
	add := func(kind FrontendKind, number uint32, addrs ...netip.Addr) {
		for _, addr := range addrs {
			if addr.Is4() == clusterIP.Is4() && isPort(number) {
				all = append(all, portAddress{kind, netip.AddrPortFrom(addr, uint16(number))})
			}
		}
	}
	add(ClusterIP, port.Port, clusterIP)
	add(NodePort, port.NodePort, netip.IPv4Unspecified(), netip.IPv6Unspecified())
	for _, ingress := range service.LoadBalancerIngress {
		if ingress.IpMode == ksrv1.Service_Ingress_IP_MODE_VIP {
			add(LoadBalancer, port.Port, Addrs([]string{ingress.Ip})...)
		}
	}
	add(ExternalIP, port.Port, Addrs(service.ExternalIps)...)
	return all
}

func endpointsOf(all []*ksrv1.EndpointSlice, portName string, protocol ksrv1.Protocol) endpoints {
	found := endpoints{}
	for _, slice := range all {
		for _, port := range slice.Ports {
			if port.Name != portName || port.Protocol != protocol || !isPort(port.GetPort()) {
				continue
			}
			for _, each := range slice.Endpoints {
				for _, addr := range Addrs(each.Addresses[:min(1, len(each.Addresses))]) {
					// A new pod can get the address of one that is still terminating.
					if key := netip.AddrPortFrom(addr, uint16(port.GetPort())); found[key] == nil || !each.Terminating {
						found[key] = each
					}
				}
			}
		}
	}
	return found
}

func (n *localNode) clusterWide(found endpoints) choice {
	if n == nil {
		return firstChoice(found, (*endpoint).GetReady, isDraining)
	}
	// Topology hints apply only if every ready endpoint has them.
	hinted := func(hints func(*endpoint) []string, name string) func(*endpoint) bool {
		for _, each := range found {
			if each.Ready && len(hints(each)) == 0 {
				return func(*endpoint) bool { return false }
			}
		}
		return func(each *endpoint) bool { return each.Ready && slices.Contains(hints(each), name) }
	}
	forNode := hinted((*endpoint).GetForNodes, n.node)
	forZone := hinted((*endpoint).GetForZones, n.zone)
	return firstChoice(found, forNode, forZone, (*endpoint).GetReady, isDraining)
}

func (n *localNode) onNode(found endpoints) choice {
	return firstChoice(found, n.isReadyHere, func(each *endpoint) bool { return each.Node == n.node && isDraining(each) })
}

func (n *localNode) isReadyHere(each *endpoint) bool { return each.Node == n.node && each.Ready }

func isDraining(each *endpoint) bool { return each.Serving && each.Terminating }

// A choice has the same back ends in both forms that a front end has.
type choice struct {
	addrs   []netip.AddrPort
	details []Backend
}

// firstChoice returns the endpoints that pass the first filter that any endpoint passes, sorted by address.
func firstChoice(found endpoints, filters ...func(*endpoint) bool) (chosen choice) {
	for i := 0; i < len(filters) && len(chosen.addrs) == 0; i++ {
		for addr, each := range found {
			if filters[i](each) {
				chosen.addrs = append(chosen.addrs, addr)
			}
		}
	}
	slices.SortFunc(chosen.addrs, netip.AddrPort.Compare)
	for _, addr := range chosen.addrs {
		each := found[addr]
		backend := Backend{Addr: addr, Node: each.Node, Zone: each.Zone, Draining: !each.Ready}
		if each.Target.GetKind() == "Pod" {
			backend.Pod = strings.TrimPrefix(each.Target.Namespace+"/"+each.Target.Name, "/")
		}
		chosen.details = append(chosen.details, backend)
	}
	return chosen
}

// countLocal counts the ready addresses on this node. Like kube-proxy, it includes ports that the service lacks.
func (n *localNode) countLocal(all []*ksrv1.EndpointSlice) int {
	type served struct {
		name     string
		protocol ksrv1.Protocol
	}
	ports := map[served]bool{}
	ready := map[netip.Addr]bool{}
	for _, slice := range all {
		for _, port := range slice.Ports {
			ports[served{port.Name, port.Protocol}] = true
		}
	}
	for port := range ports {
		for _, backend := range firstChoice(endpointsOf(all, port.name, port.protocol), n.isReadyHere).addrs {
			ready[backend.Addr()] = true
		}
	}
	return len(ready)
}

func sourceRanges(service *ksrv1.Service, clusterIP netip.Addr) (ranges []netip.Prefix) {
	for _, text := range service.LoadBalancerSourceRanges {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil && prefix.Addr().Is4() == clusterIP.Is4() {
			if prefix.Bits() == 0 {
				return nil
			}
			ranges = append(ranges, prefix)
		}
	}
	return ranges
}
