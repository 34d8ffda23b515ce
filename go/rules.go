package ksr

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"example.com/ksr/ksrv1"
)

// A Direction says whether a connection enters or leaves a pod.
type Direction int

// Ingress is traffic to a pod, and Egress is traffic from a pod.
const (
	Ingress Direction = iota
	Egress
)

// A Rule matches traffic whose peer is in one of Sets or Ranges, and whose destination port is in Ports.
type Rule struct {
	// Policy is "namespace/name". It is empty for the first rule, which lets a pod reach itself, and for the last rule,
	// which is the pod's default.
	Policy string
	Allow  bool
	// [Firewall.Members] returns the addresses in each of the Sets. Many rules share one set.
	Sets []string
	// Ranges do not overlap.
	Ranges []netip.Prefix
	// AllPorts stands for every port of every protocol, ICMP too.
	AllPorts bool
	Ports    []PortRange
}

// A PortRange includes both ends.
type PortRange struct {
	Protocol    ksrv1.Protocol
	First, Last uint16
}

type storedRule = ksrv1.FirewallEntry_Rule

func allAddresses() []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
}

// Rules returns a pod's rules in order. The first rule that matches decides, and the last rule matches everything. An
// unknown pod has a single rule, which denies everything.
func (f *Firewall) Rules(name string, direction Direction) (rules []Rule) {
	add := func(rule Rule) {
		if rule.Ranges = withoutOverlaps(rule.Ranges); len(rule.Sets)+len(rule.Ranges) > 0 && (rule.AllPorts || len(rule.Ports) > 0) {
			rules = append(rules, rule)
		}
	}
	pod := f.pods[name]
	add(Rule{Allow: true, Ranges: within(pod.GetIps(), allAddresses()), AllPorts: true})
	for _, each := range f.ordered(pod, direction) {
		rule := Rule{Policy: each.policy, Allow: each.Action == ksrv1.FirewallEntry_ACTION_ALLOW}
		if !rule.Allow && !isUnderstood(each.storedRule) {
			add(Rule{Policy: rule.Policy, Ranges: allAddresses(), AllPorts: true})
			continue
		}
		if direction == Egress {
			byPort := f.byDestinationPort(each.storedRule)
			for _, port := range slices.SortedFunc(maps.Keys(byPort), comparePorts) {
				add(Rule{Policy: rule.Policy, Allow: rule.Allow, Ranges: byPort[port], Ports: []PortRange{port}})
			}
		} else {
			rule.Ports = numbers(each.NamedPorts, pod.Ports)
		}
		for _, ports := range each.Ports {
			rule.Ports = appendPorts(rule.Ports, ports.Protocol, ports.First, ports.Last)
		}
		rule.AllPorts = each.AllPorts
		rule.Sets, rule.Ranges = f.peers(each.storedRule)
		add(rule)
	}
	last := pod.GetIngressDefault()
	if direction == Egress {
		last = pod.GetEgressDefault()
	}
	add(Rule{Allow: last == ksrv1.FirewallEntry_ACTION_ALLOW, Ranges: allAddresses(), AllPorts: true})
	return rules
}

// isUnderstood reports whether every peer and port of the rule is valid. An invalid part matches nothing, which is safe
// only in a rule that allows traffic.
func isUnderstood(rule *storedRule) bool {
	for _, peer := range rule.Peers {
		if _, ok := parseBlock(peer); !ok && (peer.Cidr != "" || peer.Set == "") {
			return false
		}
	}
	for _, ports := range rule.Ports {
		if appendPorts(nil, ports.Protocol, ports.First, ports.Last) == nil {
			return false
		}
	}
	return !slices.ContainsFunc(rule.NamedPorts, func(port *ksrv1.FirewallEntry_NamedPort) bool { return !knownProtocol(port.Protocol) })
}

type policyRule struct {
	policy string
	*storedRule
}

// ordered returns the rules of the pod's policies, sorted by their order. Denials come first among equal orders.
func (f *Firewall) ordered(pod *ksrv1.FirewallEntry_Pod, direction Direction) (all []policyRule) {
	for _, set := range pod.GetPolicySets() {
		for _, policy := range f.policies[set] {
			rules := policy.Ingress
			if direction == Egress {
				rules = policy.Egress
			}
			for _, rule := range rules {
				all = append(all, policyRule{policy.Name, rule})
			}
		}
	}
	rank := func(rule policyRule) uint64 {
		if rule.Action == ksrv1.FirewallEntry_ACTION_ALLOW {
			return 2*uint64(rule.Order) + 1
		}
		return 2 * uint64(rule.Order)
	}
	slices.SortStableFunc(all, func(a, b policyRule) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a.policy, b.policy))
	})
	return all
}

func (f *Firewall) peers(rule *storedRule) (sets []string, ranges []netip.Prefix) {
	for _, peer := range rule.Peers {
		switch {
		case peer.Set != "" && peer.Cidr != "":
			block := rangesOf(peer)
			for _, member := range f.members[peer.Set] {
				ranges = append(ranges, within(member.Ips, block)...)
			}
		case peer.Set != "":
			sets = append(sets, peer.Set)
		case peer.Cidr != "":
			ranges = append(ranges, rangesOf(peer)...)
		}
	}
	return sets, ranges
}

// byDestinationPort resolves an egress rule's named ports on each peer, and returns the peers' addresses by port.
func (f *Firewall) byDestinationPort(rule *storedRule) map[PortRange][]netip.Prefix {
	if len(rule.NamedPorts) == 0 {
		return nil
	}
	byPort := map[PortRange][]netip.Prefix{}
	for _, peer := range rule.Peers {
		block := rangesOf(peer)
		for _, member := range f.members[peer.Set] {
			for _, port := range numbers(rule.NamedPorts, member.Ports) {
				byPort[port] = append(byPort[port], within(member.Ips, block)...)
			}
		}
	}
	return byPort
}

// resolvesMembers reports whether the policy's resolved rules contain addresses from one of the sets, rather than only
// the set's name. Such rules change when the set's members do.
func resolvesMembers(policy *ksrv1.FirewallEntry_Policy, sets map[string]bool) bool {
	for i, rule := range slices.Concat(policy.Ingress, policy.Egress) {
		namesPorts := i >= len(policy.Ingress) && len(rule.NamedPorts) > 0
		for _, peer := range rule.Peers {
			if sets[peer.Set] && (namesPorts || peer.Cidr != "") {
				return true
			}
		}
	}
	return false
}

// denyingAll returns the substitute for a policy that cannot be decoded. It denies everything, because the real policy
// may be a denial.
func denyingAll(name string) *ksrv1.FirewallEntry_Policy {
	peers := []*ksrv1.FirewallEntry_Peer{{Cidr: "0.0.0.0/0"}, {Cidr: "::/0"}}
	rules := []*storedRule{{Action: ksrv1.FirewallEntry_ACTION_DENY, Peers: peers, AllPorts: true}}
	return &ksrv1.FirewallEntry_Policy{Name: name, Ingress: rules, Egress: rules}
}

// numbers returns the numbers of the named ports on a pod that declares the ports in declared.
func numbers(names, declared []*ksrv1.FirewallEntry_NamedPort) (ports []PortRange) {
	for _, port := range declared {
		isSamePort := func(each *ksrv1.FirewallEntry_NamedPort) bool {
			return each.Name == port.Name && each.Protocol == port.Protocol
		}
		if slices.ContainsFunc(names, isSamePort) {
			ports = appendPorts(ports, port.Protocol, port.Number, port.Number)
		}
	}
	return ports
}

func appendPorts(ports []PortRange, protocol ksrv1.Protocol, first, last uint32) []PortRange {
	if !knownProtocol(protocol) || first > last || last > 65535 {
		return ports
	}
	return append(ports, PortRange{protocol, uint16(first), uint16(last)})
}

func comparePorts(a, b PortRange) int {
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.First, b.First))
}
