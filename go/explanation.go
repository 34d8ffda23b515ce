package ksr

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"example.com/ksr/ksrv1"
)

// An explanation names this many allowed peers at most, and tries this many of each rule's peers to find them.
const examplesShown, examplesTried = 3, 16

// An Explanation says why one end allows or denies a connection. It prints as one line.
type Explanation struct {
	// Rule decides, and its Allow is the verdict.
	Rule Rule
	// PassedBy has the rules that passed the connection on to a later tier first.
	PassedBy []Rule
	// The peer may use AllowedPorts. So in a denial the port is wrong, unless the list is empty and the peer is wrong.
	AllowedPorts []PortRange
	// If the peer is wrong, AllowedPeers has a few pods, nodes or ranges that the rules allow.
	AllowedPeers []AllowedPeer
}

// An AllowedPeer is the name of a pod, a node or a range, with the ports that it may use.
type AllowedPeer struct {
	Name  string
	Ports []PortRange
}

// Explain gives the verdict of [Firewall.Allows] with its reason. It is meant for logs and tools, and not for each packet.
func (f *Firewall) Explain(pod string, direction Direction, peer netip.Addr, protocol ksrv1.Protocol, port uint16) Explanation {
	rules := f.Rules(pod, direction)
	matching := f.withPeer(rules, peer)
	e := Explanation{AllowedPorts: allowedPorts(matching)}
	if e.Rule, e.PassedBy = decide(matching, protocol, port); len(e.AllowedPorts) > 0 {
		return e
	}
	for _, rule := range rules {
		if !rule.Allow || rule.Policy == "" && rule.Tier != TierDefault || len(e.AllowedPeers) == examplesShown {
			continue
		}
		for _, each := range f.examples(rule, peer) {
			isShown := slices.ContainsFunc(e.AllowedPeers, func(other AllowedPeer) bool { return other.Name == each.name })
			if each.name == pod || isShown {
				continue
			} else if ports := allowedPorts(f.withPeer(rules, each.addr)); len(ports) > 0 {
				e.AllowedPeers = append(e.AllowedPeers, AllowedPeer{each.name, ports})
				break
			}
		}
	}
	return e
}

// decide returns the rule that decides among those that match a peer, and the rules that passed the connection on.
func decide(rules []Rule, protocol ksrv1.Protocol, port uint16) (decides Rule, passedBy []Rule) {
	for _, rule := range rules {
		if !rule.hasPort(protocol, port) || len(passedBy) > 0 && passedBy[len(passedBy)-1].Tier == rule.Tier {
			continue
		} else if !rule.Pass {
			return rule, passedBy
		}
		passedBy = append(passedBy, rule)
	}
	return Rule{Tier: TierDefault}, passedBy
}

// allowedPorts decides once for each stretch of ports in which no rule's range begins or ends.
func allowedPorts(rules []Rule) (allowed []PortRange) {
	for _, protocol := range []ksrv1.Protocol{ksrv1.Protocol_PROTOCOL_SCTP, ksrv1.Protocol_PROTOCOL_TCP, ksrv1.Protocol_PROTOCOL_UDP} {
		starts := []int{1, 65536}
		for _, rule := range rules {
			for _, each := range rule.Ports {
				if each.Protocol == protocol {
					starts = append(starts, max(int(each.First), 1), int(each.Last)+1)
				}
			}
		}
		slices.Sort(starts)
		starts = slices.Compact(starts)
		// For each stretch, these are the rule that has decided, and the last one that has passed it on.
		decided, passed := make([]*Rule, len(starts)), make([]*Rule, len(starts))
		for r := range rules {
			rule, depth := &rules[r], 0
			for i, change := range rangeEdges(rule, protocol, starts) {
				if depth += change; depth <= 0 && !rule.AllPorts || decided[i] != nil || passed[i] != nil && passed[i].Tier == rule.Tier {
					continue
				} else if rule.Pass {
					passed[i] = rule
				} else {
					decided[i] = rule
				}
			}
		}
		wasAllowed := false
		for i, next := range starts[1:] {
			isAllowed := decided[i] != nil && decided[i].Allow
			if isAllowed && wasAllowed {
				allowed[len(allowed)-1].Last = uint16(next - 1)
			} else if isAllowed {
				allowed = append(allowed, PortRange{protocol, uint16(starts[i]), uint16(next - 1)})
			}
			wasAllowed = isAllowed
		}
	}
	return allowed
}

// rangeEdges returns, for each stretch, how many more of the rule's port ranges begin there than end there.
func rangeEdges(rule *Rule, protocol ksrv1.Protocol, starts []int) []int {
	edges := make([]int, len(starts))
	for _, each := range rule.Ports {
		if each.Protocol == protocol {
			first, _ := slices.BinarySearch(starts, int(each.First))
			end, _ := slices.BinarySearch(starts, int(each.Last)+1)
			edges[first]++
			edges[end]--
		}
	}
	return edges
}

type example struct {
	name string
	addr netip.Addr
}

// examples returns the first few of a rule's peers, each with one address. A range around the denied address is allowed
// only in part.
func (f *Firewall) examples(rule Rule, denied netip.Addr) (all []example) {
	for _, set := range rule.Sets {
		for _, name := range slices.Sorted(f.members.Get(set).Keys()) {
			if addrs := Addrs(f.members.Get(set).Get(name).Ips); len(addrs) > 0 && len(all) < examplesTried {
				all = append(all, example{name, addrs[0]})
			}
		}
	}
	for _, each := range rule.Ranges[:min(len(rule.Ranges), examplesTried-len(all))] {
		name := each.String()
		if each.Contains(denied.Unmap().WithZone("")) {
			name = "some of " + name
		}
		all = append(all, example{name, each.Addr()})
	}
	return all
}

func (e Explanation) String() (text string) {
	for _, rule := range e.PassedBy {
		text += "passed on by " + rule.origin() + "; "
	}
	if e.Rule.Allow {
		return text + "allowed by " + e.Rule.origin()
	} else if text += "denied by " + e.Rule.origin(); len(e.AllowedPorts) > 0 {
		return text + "; the port is wrong: this peer may use " + describePorts(e.AllowedPorts)
	}
	text += "; the peer is wrong: it may use no port"
	separator := ", unlike"
	for _, peer := range e.AllowedPeers {
		text += fmt.Sprintf("%s %s (%s)", separator, printable(peer.Name), describePorts(peer.Ports))
		separator = " and"
	}
	return text
}

func (r Rule) origin() string {
	if r.Tier == TierDefault {
		return "the pod's default"
	} else if r.Policy == "" {
		return "the rule that a pod may reach itself"
	}
	kind := map[Tier]string{TierAdmin: "Admin policy", TierNetworkPolicy: "NetworkPolicy", TierBaseline: "Baseline policy"}[r.Tier]
	text := fmt.Sprintf("%s %s, rule %d", kind, printable(r.Policy), r.Index)
	if r.Name != "" {
		text += ` "` + printable(r.Name) + `"`
	}
	return text
}

// printable escapes control characters, so that a name cannot forge a line of a log.
func printable(text string) string {
	var safe strings.Builder
	for _, char := range text {
		if quoted := strconv.QuoteRune(char); strconv.IsPrint(char) {
			safe.WriteRune(char)
		} else {
			safe.WriteString(quoted[1 : len(quoted)-1])
		}
	}
	return safe.String()
}

// describePorts returns text such as "TCP 80,8000-8100; UDP all".
func describePorts(ranges []PortRange) (text string) {
	for i, each := range ranges {
		if i > 0 && ranges[i-1].Protocol == each.Protocol {
			text += ","
		} else {
			text += "; " + strings.TrimPrefix(each.Protocol.String(), "PROTOCOL_") + " "
		}
		switch {
		case each.First == 1 && each.Last == 65535:
			text += "all"
		case each.First == each.Last:
			text += fmt.Sprint(each.First)
		default:
			text += fmt.Sprintf("%d-%d", each.First, each.Last)
		}
	}
	return strings.TrimPrefix(text, "; ")
}
