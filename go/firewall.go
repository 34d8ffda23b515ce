package ksr

import (
	"errors"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/ksrv1"
)

const (
	policySets = "sets/policies/"
	peerSets   = "sets/peers/"
)

// A Firewall holds one node's pods and their rules. A pod that is missing here is not known yet, and the agent must
// deny its traffic.
type Firewall struct {
	prefix, nodePrefix string
	pods               map[string]*ksrv1.FirewallEntry_Pod
	// policies and members are indexed by set, and then by name.
	policies map[string]map[string]*preparedPolicy
	members  map[string]map[string]*ksrv1.FirewallEntry_Member
	// addresses counts the members of a set that have each address. Two members can briefly have the same address.
	addresses map[string]map[netip.Addr]int
}

func newFirewall(prefix, node string) *Firewall {
	return &Firewall{
		prefix:     prefix,
		nodePrefix: prefix + "nodes/" + node + "/",
		pods:       map[string]*ksrv1.FirewallEntry_Pod{},
		policies:   map[string]map[string]*preparedPolicy{},
		members:    map[string]map[string]*ksrv1.FirewallEntry_Member{},
		addresses:  map[string]map[netip.Addr]int{},
	}
}

// Pods returns the pods by "namespace/name", in no particular order.
func (f *Firewall) Pods() iter.Seq2[string, *ksrv1.FirewallEntry_Pod] { return maps.All(f.pods) }

// Pod returns the pod "namespace/name", or nil if the pod is not known.
func (f *Firewall) Pod(name string) *ksrv1.FirewallEntry_Pod { return f.pods[name] }

// PodAt returns the pod that has this address. While an address moves from one pod to another, both pods can list it,
// and the result is then nil.
func (f *Firewall) PodAt(addr netip.Addr) (found *ksrv1.FirewallEntry_Pod) {
	for _, pod := range f.pods {
		if slices.Contains(Addrs(pod.Ips), addr.Unmap()) {
			if found != nil {
				return nil
			}
			found = pod
		}
	}
	return found
}

// Members returns the addresses in a set that a [Rule] names, in no particular order.
func (f *Firewall) Members(set string) iter.Seq[netip.Addr] { return maps.Keys(f.addresses[set]) }

// Allows reports whether the pod "namespace/name" may accept a connection from peer, or open a connection to peer. The
// port is the destination port. A flow between two pods must pass both the sender's egress rules and the receiver's
// ingress rules.
//
// Each call resolves the pod's rules, so a data plane should program [Firewall.Rules] instead.
func (f *Firewall) Allows(pod string, direction Direction, peer netip.Addr, protocol ksrv1.Protocol, port uint16) bool {
	rule, _ := decide(f.withPeer(f.Rules(pod, direction), peer), protocol, port)
	return rule.Allow
}

// withPeer returns the rules that match the peer.
func (f *Firewall) withPeer(rules []Rule, peer netip.Addr) (matching []Rule) {
	peer = peer.Unmap().WithZone("")
	for _, rule := range rules {
		if slices.ContainsFunc(rule.Sets, func(set string) bool { return f.addresses[set][peer] > 0 }) || anyContains(rule.Ranges, peer) {
			matching = append(matching, rule)
		}
	}
	return matching
}

func (f *Firewall) apply(edits []edit, batch *Batch) {
	pods := map[string]bool{}
	changedPolicySets := map[string]bool{}
	sets := map[string]bool{}
	for _, e := range edits {
		if !strings.HasPrefix(e.key, f.prefix) {
			continue
		}
		var entry *ksrv1.FirewallEntry
		var err error
		if !e.deleted {
			if entry, err = f.decode(e.key, e.value); err != nil {
				batch.Undecodable = append(batch.Undecodable, &DecodeError{e.key, err})
			}
		}
		if name, ok := strings.CutPrefix(e.key, f.nodePrefix); ok && !proto.Equal(f.pods[name], entry.GetPod()) {
			if f.pods[name], pods[name] = entry.GetPod(), true; entry == nil {
				delete(f.pods, name)
			}
		} else if set, name, ok := inSet(e.key, f.prefix+policySets); ok {
			policy := entry.GetPolicy()
			if err != nil {
				policy = denyingAll(e.key)
			}
			if f.setPolicy(set, name, policy) {
				changedPolicySets[set] = true
			}
		} else if set, name, ok := inSet(e.key, f.prefix+peerSets); ok {
			if f.setMember(set, name, entry.GetMember()) {
				sets[set] = true
			}
		}
	}
	for set, policies := range f.policies {
		for _, policy := range policies {
			changedPolicySets[set] = changedPolicySets[set] || len(sets) > 0 && policy.resolvesMembers(sets)
		}
	}
	for name, pod := range f.pods {
		if slices.ContainsFunc(pod.PolicySets, func(set string) bool { return changedPolicySets[set] }) {
			pods[name] = true
		}
	}
	batch.FirewallPods = slices.Sorted(maps.Keys(pods))
	batch.FirewallSets = slices.Sorted(maps.Keys(sets))
}

func inSet(key, folder string) (set, name string, ok bool) {
	if rest, ok := strings.CutPrefix(key, folder); ok {
		return strings.Cut(rest, "/")
	}
	return "", "", false
}

// setPolicy stores the policy, or deletes the entry if the policy is nil. It reports whether anything changed.
func (f *Firewall) setPolicy(set, name string, policy *ksrv1.FirewallEntry_Policy) bool {
	old, existed := f.policies[set][name]
	if policy == nil {
		deleteNested(f.policies, set, name)
		return existed
	} else if existed && proto.Equal(old.stored, policy) {
		return false
	}
	setNested(f.policies, set, name, preparePolicy(policy))
	return true
}

// setMember stores the member, or deletes the entry if the member is nil. It reports whether anything changed.
func (f *Firewall) setMember(set, name string, member *ksrv1.FirewallEntry_Member) bool {
	old := f.members[set][name]
	f.count(set, old, -1)
	f.count(set, member, 1)
	if member == nil {
		deleteNested(f.members, set, name)
	} else {
		setNested(f.members, set, name, member)
	}
	return !proto.Equal(old, member)
}

func (f *Firewall) count(set string, member *ksrv1.FirewallEntry_Member, step int) {
	for _, addr := range Addrs(member.GetIps()) {
		if f.addresses[set] == nil {
			f.addresses[set] = map[netip.Addr]int{}
		}
		if f.addresses[set][addr] += step; f.addresses[set][addr] == 0 {
			delete(f.addresses[set], addr)
		}
	}
	if len(f.addresses[set]) == 0 {
		delete(f.addresses, set)
	}
}

func (f *Firewall) decode(key string, value []byte) (*ksrv1.FirewallEntry, error) {
	entry := &ksrv1.FirewallEntry{}
	if err := decode(value, entry); err != nil {
		return nil, err
	}
	if entry.GetPod() != nil && key == f.nodePrefix+entry.GetPod().Name ||
		entry.GetPolicy() != nil && strings.HasPrefix(key, f.prefix+policySets) ||
		entry.GetMember() != nil && strings.HasPrefix(key, f.prefix+peerSets) {
		return entry, nil
	}
	return nil, errors.New("it is not the entry that its key names")
}

// namedSets returns the prefixes of the sets that a value names. A pod names sets of policies, and a policy names sets
// of peers. The follower's goroutine calls this method, so it must use only fields that never change.
func (f *Firewall) namedSets(key string, value []byte) (prefixes []string) {
	if strings.HasPrefix(key, f.prefix+peerSets) {
		return nil
	}
	add := func(folder, set string) {
		if set != "" && !strings.Contains(set, "/") {
			prefixes = append(prefixes, f.prefix+folder+set+"/")
		}
	}
	// The error is ignored here, because the view reports it when it decodes the same value.
	entry, _ := f.decode(key, value)
	for _, set := range entry.GetPod().GetPolicySets() {
		add(policySets, set)
	}
	for _, rule := range slices.Concat(entry.GetPolicy().GetIngress(), entry.GetPolicy().GetEgress()) {
		for _, peer := range rule.Peers {
			add(peerSets, peer.Set)
		}
	}
	return prefixes
}
