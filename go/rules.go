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

// A Tier is a group of rules.
type Tier int

// A pod's rules come in these tiers, in this order. TierAdmin also has the rule that lets a pod reach itself, and
// TierDefault has only the last rule, which matches everything.
const (
	TierAdmin Tier = iota
	TierNetworkPolicy
	TierBaseline
	TierDefault
)

// The rules of a NetworkPolicy have this order, which lies between those of the other tiers.
const networkPolicyOrder = 1_000_000

// A Rule matches traffic whose peer is in one of Sets or Ranges, and whose destination port is in Ports.
type Rule struct {
	// Policy is "namespace/name", or the name of a cluster-wide policy. It is empty for the first rule, which lets a pod
	// reach itself, and for the last rule, which is the pod's default.
	Policy string
	Allow  bool
	// [Firewall.Members] returns the addresses in each of the Sets. Many rules share one set.
	Sets []string
	// Ranges do not overlap.
	Ranges []netip.Prefix
	// AllPorts stands for every port of every protocol, ICMP too.
	AllPorts bool
	Ports    []PortRange
	Tier     Tier
	// Traffic that matches a rule with Pass skips the rest of its tier. Allow is then false, so an agent that ignores
	// this field denies the traffic, and never allows too much.
	Pass bool
	// The policy has the rule at this Index of its ingress or egress, and may give it a Name.
	Index int
	Name  string
}

// A PortRange includes both ends.
type PortRange struct {
	Protocol    ksrv1.Protocol
	First, Last uint16
}

func (r *Rule) hasPort(protocol ksrv1.Protocol, port uint16) bool {
	for _, each := range r.Ports {
		if each.Protocol == protocol && each.First <= port && port <= each.Last {
			return true
		}
	}
	return r.AllPorts
}

func allAddresses() []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
}

// Rules returns a pod's rules in order, tier by tier. The first rule that matches decides, unless it has Pass, and the
// last rule matches everything. An unknown pod has a single rule, which denies everything.
func (f *Firewall) Rules(name string, direction Direction) (rules []Rule) {
	add := func(rule Rule) {
		if len(rule.Sets)+len(rule.Ranges) > 0 {
			rules = append(rules, rule)
		}
	}
	pod := f.pods.Get(name)
	add(Rule{Allow: true, Ranges: withoutOverlaps(within(pod.GetIps(), allAddresses())), AllPorts: true})
	for _, each := range f.ordered(pod, direction) {
		rule := each.Rule
		rule.Sets, rule.Ranges, rule.Ports = nil, nil, nil
		if direction == Egress {
			byPort := f.byDestinationPort(each)
			for _, port := range slices.SortedFunc(maps.Keys(byPort), comparePorts) {
				named := rule
				named.Ranges, named.AllPorts, named.Ports = withoutOverlaps(byPort[port]), false, []PortRange{port}
				add(named)
			}
		} else {
			rule.Ports = each.portNumbers(pod.Ports)
		}
		if rule.Ports = append(rule.Ports, each.Ports...); rule.AllPorts || len(rule.Ports) > 0 {
			// The caller gets copies, because the prepared rule is shared by all pods.
			rule.Sets = slices.Clone(each.Sets)
			rule.Ranges = f.ranges(each)
			add(rule)
		}
	}
	last := pod.GetIngressDefault()
	if direction == Egress {
		last = pod.GetEgressDefault()
	}
	add(Rule{Allow: last == ksrv1.FirewallEntry_ACTION_ALLOW, Ranges: allAddresses(), AllPorts: true, Tier: TierDefault})
	return rules
}

// ordered returns the rules of the pod's policies, sorted by their order. Denials come first among equal orders.
func (f *Firewall) ordered(pod *ksrv1.FirewallEntry_Pod, direction Direction) (all []*preparedRule) {
	for _, set := range pod.GetPolicySets() {
		for policy := range f.policies.Get(set).Values() {
			if direction == Egress {
				all = append(all, policy.egress...)
			} else {
				all = append(all, policy.ingress...)
			}
		}
	}
	slices.SortStableFunc(all, func(a, b *preparedRule) int {
		return cmp.Or(cmp.Compare(a.precedence(), b.precedence()), cmp.Compare(a.Policy, b.Policy))
	})
	return all
}

func (f *Firewall) ranges(rule *preparedRule) []netip.Prefix {
	ranges := slices.Clone(rule.Ranges)
	if len(rule.narrowedSets) == 0 {
		return ranges
	}
	for _, each := range rule.narrowedSets {
		for member := range f.members.Get(each.set).Values() {
			ranges = append(ranges, within(member.Ips, each.block)...)
		}
	}
	return withoutOverlaps(ranges)
}

// byDestinationPort resolves an egress rule's named ports on each peer, and returns the peers' addresses by port.
func (f *Firewall) byDestinationPort(rule *preparedRule) map[PortRange][]netip.Prefix {
	if len(rule.portNames) == 0 {
		return nil
	}
	sets := slices.Clone(rule.narrowedSets)
	for _, set := range rule.Sets {
		sets = append(sets, narrowedSet{set, allAddresses()})
	}
	byPort := map[PortRange][]netip.Prefix{}
	for _, each := range sets {
		for member := range f.members.Get(each.set).Values() {
			for _, port := range rule.portNumbers(member.Ports) {
				byPort[port] = append(byPort[port], within(member.Ips, each.block)...)
			}
		}
	}
	return byPort
}

// denyingAll returns the substitute for a policy that cannot be decoded. It denies everything, because the real policy
// may be a denial.
func denyingAll(name string) *ksrv1.FirewallEntry_Policy {
	peers := []*ksrv1.FirewallEntry_Peer{{Cidr: "0.0.0.0/0"}, {Cidr: "::/0"}}
	rules := []*ksrv1.FirewallEntry_Rule{{Action: ksrv1.FirewallEntry_ACTION_DENY, Peers: peers, AllPorts: true}}
	return &ksrv1.FirewallEntry_Policy{Name: name, Ingress: rules, Egress: rules}
}

func comparePorts(a, b PortRange) int {
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.First, b.First))
}
