package ksr

import (
	"cmp"
	"net/netip"
	"slices"

	"example.com/ksr/ksrv1"
)

// A preparedPolicy holds the part of a policy's resolved rules that is the same for every pod. That part is worked out
// once, when the policy arrives.
type preparedPolicy struct {
	stored          *ksrv1.FirewallEntry_Policy
	ingress, egress []*preparedRule
}

type preparedRule struct {
	// The Rule has the sets whose members are all peers, the ranges, and the ports that are given by number.
	Rule
	order uint32
	// The members of these sets are peers only if they are within the set's block.
	narrowedSets []narrowedSet
	portNames    map[portName]bool
}

type narrowedSet struct {
	set string
	// The ranges of the block are sorted, and do not overlap.
	block []netip.Prefix
}

type portName struct {
	protocol ksrv1.Protocol
	name     string
}

func preparePolicy(stored *ksrv1.FirewallEntry_Policy) *preparedPolicy {
	policy := &preparedPolicy{stored: stored}
	for position, rule := range stored.Ingress {
		policy.ingress = append(policy.ingress, prepareRule(stored.Name, position, rule))
	}
	for position, rule := range stored.Egress {
		policy.egress = append(policy.egress, prepareRule(stored.Name, position, rule))
	}
	return policy
}

// prepareRule leaves out an invalid peer or port. That is safe only in a rule that allows traffic, so a denial with an
// invalid part denies everything.
func prepareRule(policy string, index int, stored *ksrv1.FirewallEntry_Rule) *preparedRule {
	if stored.Index != nil {
		index = int(*stored.Index)
	}
	tier := TierNetworkPolicy + Tier(cmp.Compare(stored.Order, networkPolicyOrder))
	denial := Rule{Policy: policy, Index: index, Name: stored.Name, Tier: tier}
	allow := stored.Action == ksrv1.FirewallEntry_ACTION_ALLOW
	rule := &preparedRule{Rule: denial, order: stored.Order}
	rule.Allow, rule.Pass, rule.AllPorts = allow, stored.Pass && !allow, stored.AllPorts
	for _, ports := range stored.Ports {
		rule.Ports = appendPorts(rule.Ports, ports.Protocol, ports.First, ports.Last)
	}
	valid := len(rule.Ports) == len(stored.Ports)
	if len(stored.NamedPorts) > 0 {
		rule.portNames = map[portName]bool{}
	}
	for _, port := range stored.NamedPorts {
		rule.portNames[portName{port.Protocol, port.Name}] = true
		valid = valid && knownProtocol(port.Protocol)
	}
	for _, peer := range stored.Peers {
		switch block, ok := rangesOf(peer); {
		case ok && peer.Set == "":
			rule.Ranges = append(rule.Ranges, block...)
		case ok:
			rule.narrowedSets = append(rule.narrowedSets, narrowedSet{peer.Set, block})
		case peer.Cidr == "" && peer.Set != "":
			rule.Sets = append(rule.Sets, peer.Set)
		default:
			valid = false
		}
	}
	if !valid && !allow {
		denial.Ranges, denial.AllPorts = allAddresses(), true
		return &preparedRule{Rule: denial, order: stored.Order}
	}
	rule.Ranges = withoutOverlaps(rule.Ranges)
	return rule
}

// resolvesMembers reports whether the resolved rules contain addresses from one of the sets, rather than only the set's
// name. Such rules change when the set's members do.
func (p *preparedPolicy) resolvesMembers(sets map[string]bool) bool {
	narrows := func(rule *preparedRule) bool {
		return slices.ContainsFunc(rule.narrowedSets, func(each narrowedSet) bool { return sets[each.set] })
	}
	namesPorts := func(rule *preparedRule) bool {
		return len(rule.portNames) > 0 && slices.ContainsFunc(rule.Sets, func(set string) bool { return sets[set] })
	}
	return slices.ContainsFunc(p.ingress, narrows) || slices.ContainsFunc(p.egress, narrows) ||
		slices.ContainsFunc(p.egress, namesPorts)
}

// Of the rules that match, the one with the lowest precedence comes first. A denial wins a tie, and then a pass.
func (r *preparedRule) precedence() uint64 {
	if r.Allow {
		return 3*uint64(r.order) + 2
	} else if r.Pass {
		return 3*uint64(r.order) + 1
	}
	return 3 * uint64(r.order)
}

// portNumbers returns the numbers of the rule's named ports, on a pod that declares these ports.
func (r *preparedRule) portNumbers(declared []*ksrv1.FirewallEntry_NamedPort) (ports []PortRange) {
	if len(r.portNames) == 0 {
		return nil
	}
	for _, port := range declared {
		if r.portNames[portName{port.Protocol, port.Name}] {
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
