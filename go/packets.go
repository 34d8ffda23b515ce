package ksr

import (
	"hash/maphash"
	"iter"
	"math"
	"net/netip"
	"slices"
	"strings"
	"unique"

	"example.com/ksr/internal/cow"
	"example.com/ksr/ksrv1"
)

// Every peer's mask has this bit, and so has the mask of each rule with address ranges.
const anyAddress = 1

var setSeed = maphash.MakeSeed()

// A packetIndex indexes a firewall by address, so that a packet's verdict takes a few lookups and no allocation. No rule
// is resolved here, so a change to one pod, policy or member touches only that entry. Snapshots share its slices, so a
// change replaces them.
type packetIndex struct {
	// pods has the pods that report each address.
	pods byAddress[[]localPod]
	// rules has the rules of each set of policies.
	rules cow.Map[unique.Handle[string], indexedRules]
	peers byAddress[indexedPeer]
}

type localPod struct {
	entry *ksrv1.FirewallEntry_Pod
	addrs []netip.Addr
	// A handle is faster to look up than a name.
	policySets []unique.Handle[string]
}

type indexedRules struct{ ingress, egress []indexedRule }

// The ports and the mask of an indexedRule rule out most packets without a look at the rule itself.
type indexedRule struct {
	firstPort, lastPort uint16
	setMask             uint64
	rule                *preparedRule
}

type indexedPeer struct {
	setMask uint64
	// memberships has the sets that have the address, sorted by name, each with the member that has it.
	memberships []membership
}

type membership struct {
	set    string
	member *ksrv1.FirewallEntry_Member
}

type packet struct {
	isEgress    bool
	pod         *ksrv1.FirewallEntry_Pod
	peer        netip.Addr
	memberships []membership
	protocol    ksrv1.Protocol
	port        uint16
}

func (x *packetIndex) allows(local netip.Addr, direction Direction, peer netip.Addr, protocol ksrv1.Protocol, port uint16) bool {
	pods := x.pods.get(local)
	if len(pods) != 1 || !peer.IsValid() {
		return false
	} else if slices.Contains(pods[0].addrs, peer) {
		return true
	}
	p := packet{isEgress: direction == Egress, pod: pods[0].entry, peer: peer, protocol: protocol, port: port}
	// The peer is looked up only once a rule's ports may match.
	var setMask uint64

	var firstByTier [TierDefault]*preparedRule
	for _, set := range pods[0].policySets {
		for _, each := range x.rules.Get(set).of(direction) {
			if port < each.firstPort || port > each.lastPort {
				continue
			} else if setMask == 0 {
				found := x.peers.get(peer)
				setMask, p.memberships = found.setMask|anyAddress, found.memberships
			}
			if each.setMask&setMask == 0 {
				continue
			}
			first := &firstByTier[each.rule.Tier]
			if (*first == nil || each.rule.precedence() < (*first).precedence()) && p.matches(each.rule) {
				*first = each.rule
			}
		}
	}
	for _, rule := range firstByTier {
		if rule != nil && !rule.Pass {
			return rule.Allow
		}
	}
	if p.isEgress {
		return p.pod.EgressDefault == ksrv1.FirewallEntry_ACTION_ALLOW
	}
	return p.pod.IngressDefault == ksrv1.FirewallEntry_ACTION_ALLOW
}

func (r indexedRules) of(direction Direction) []indexedRule {
	if direction == Egress {
		return r.egress
	}
	return r.ingress
}

func (x *packetIndex) replacePod(now cow.Epoch, old, pod *ksrv1.FirewallEntry_Pod) {
	addrs := Addrs(pod.GetIps())
	var policySets []unique.Handle[string]
	for _, set := range pod.GetPolicySets() {
		policySets = append(policySets, unique.Make(set))
	}
	for _, addr := range slices.Concat(Addrs(old.GetIps()), addrs) {
		pods := slices.DeleteFunc(slices.Clone(x.pods.get(addr)), func(each localPod) bool { return each.entry == old || each.entry == pod })
		if slices.Contains(addrs, addr) {
			pods = append(pods, localPod{pod, addrs, policySets})
		}
		if len(pods) == 0 {
			x.pods.delete(now, addr)
		} else {
			x.pods.set(now, addr, pods)
		}
	}
}

func (x *packetIndex) setPolicies(now cow.Epoch, set string, policies iter.Seq[*preparedPolicy]) {
	var rules indexedRules
	for policy := range policies {
		for _, rule := range policy.ingress {
			rules.ingress = append(rules.ingress, indexRule(rule))
		}
		for _, rule := range policy.egress {
			rules.egress = append(rules.egress, indexRule(rule))
		}
	}
	if len(rules.ingress)+len(rules.egress) == 0 {
		x.rules.Delete(now, unique.Make(set))
	} else {
		x.rules.Set(now, unique.Make(set), rules)
	}
}

func (x *packetIndex) replaceMember(now cow.Epoch, set string, old, member *ksrv1.FirewallEntry_Member) {
	// With one copy of the name for all members, a comparison finds it in the cache.
	set = unique.Make(set).Value()
	addrs := Addrs(member.GetIps())
	for _, addr := range slices.Concat(Addrs(old.GetIps()), addrs) {
		isReplaced := func(each membership) bool { return each.member == old || each.member == member }
		peer := indexedPeer{memberships: slices.DeleteFunc(slices.Clone(x.peers.get(addr).memberships), isReplaced)}
		if slices.Contains(addrs, addr) {
			peer.memberships = slices.Insert(peer.memberships, positionOf(peer.memberships, set), membership{set, member})
		}
		for _, each := range peer.memberships {
			peer.setMask |= bitOf(each.set)
		}
		if len(peer.memberships) == 0 {
			x.peers.delete(now, addr)
		} else {
			x.peers.set(now, addr, peer)
		}
	}
}

func indexRule(rule *preparedRule) indexedRule {
	indexed := indexedRule{lastPort: math.MaxUint16, rule: rule}
	if !rule.AllPorts && len(rule.portNames) == 0 {
		indexed.firstPort, indexed.lastPort = math.MaxUint16, 0
		for _, ports := range rule.Ports {
			indexed.firstPort = min(indexed.firstPort, ports.First)
			indexed.lastPort = max(indexed.lastPort, ports.Last)
		}
	}
	if len(rule.Ranges) > 0 {
		indexed.setMask = anyAddress
	}
	for _, set := range rule.Sets {
		indexed.setMask |= bitOf(set)
	}
	for _, each := range rule.narrowedSets {
		indexed.setMask |= bitOf(each.set)
	}
	return indexed
}

func (p *packet) matches(rule *preparedRule) bool {
	if rule.hasPort(p.protocol, p.port) || !p.isEgress && p.hasNamedPort(rule, p.pod.Ports) {
		return blockContains(rule.Ranges, p.peer) || p.isMember(rule, func(*ksrv1.FirewallEntry_Member) bool { return true })
	}
	// A port's name is looked up on the destination, which in egress is the peer.
	return p.isEgress && len(rule.portNames) > 0 &&
		p.isMember(rule, func(member *ksrv1.FirewallEntry_Member) bool { return p.hasNamedPort(rule, member.Ports) })
}

func (p *packet) hasNamedPort(rule *preparedRule, declared []*ksrv1.FirewallEntry_NamedPort) bool {
	for _, port := range declared {
		if port.Number == uint32(p.port) && port.Protocol == p.protocol && rule.portNames[portName{port.Protocol, port.Name}] {
			return knownProtocol(port.Protocol)
		}
	}
	return false
}

// isMember reports whether one of the rule's sets has the peer, as a member for which holds is true.
func (p *packet) isMember(rule *preparedRule, holds func(*ksrv1.FirewallEntry_Member) bool) bool {
	isIn := func(set string) bool {
		for i := positionOf(p.memberships, set); i < len(p.memberships) && p.memberships[i].set == set; i++ {
			if holds(p.memberships[i].member) {
				return true
			}
		}
		return false
	}
	return slices.ContainsFunc(rule.Sets, isIn) ||
		slices.ContainsFunc(rule.narrowedSets, func(each narrowedSet) bool { return blockContains(each.block, p.peer) && isIn(each.set) })
}

func positionOf(memberships []membership, set string) int {
	position, _ := slices.BinarySearchFunc(memberships, set, func(each membership, set string) int { return strings.Compare(each.set, set) })
	return position
}

// bitOf returns a set's bit in a mask. Sets can share a bit, which only costs a look at a rule that does not match.
func bitOf(set string) uint64 { return 2 << (maphash.String(setSeed, set) % 63) }
