package ksr

import (
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/internal/cow"
	"example.com/ksr/ksrv1"
)

// A Firewall holds one node's pods and their rules. A pod that is missing here is not known yet, and the agent must
// deny its traffic.
type Firewall struct {
	prefix, nodePrefix string
	pods               cow.Map[string, *ksrv1.FirewallEntry_Pod]
	// policies and members are indexed by set, and then by name.
	policies cow.Map[string, cow.Map[string, *preparedPolicy]]
	members  cow.Map[string, cow.Map[string, *ksrv1.FirewallEntry_Member]]
	// addresses counts the members of a set that have each address. Two members can briefly have the same address.
	addresses cow.Map[string, cow.Map[netip.Addr, int]]
	// packets is nil until it is needed. An agent that only programs rules never needs it.
	packets   *packetIndex
	indexOnce *sync.Once
	epoch     cow.Epoch
}

func newFirewall(prefix, node string) *Firewall {
	return &Firewall{prefix: prefix, nodePrefix: prefix + "nodes/" + node + "/", indexOnce: new(sync.Once)}
}

func (f *Firewall) snapshot() *Firewall {
	index := *f.packetIndex()
	frozen := *f
	frozen.packets = &index
	f.epoch++
	return &frozen
}

// Pods returns the pods by "namespace/name", in no particular order.
func (f *Firewall) Pods() iter.Seq2[string, *ksrv1.FirewallEntry_Pod] { return f.pods.All() }

// Pod returns the pod "namespace/name", or nil if the pod is not known.
func (f *Firewall) Pod(name string) *ksrv1.FirewallEntry_Pod { return f.pods.Get(name) }

// PodAt returns the pod that has this address. While an address moves from one pod to another, both pods can list it,
// and the result is then nil.
func (f *Firewall) PodAt(addr netip.Addr) (found *ksrv1.FirewallEntry_Pod) {
	for pod := range f.pods.Values() {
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
func (f *Firewall) Members(set string) iter.Seq[netip.Addr] { return f.addresses.Get(set).Keys() }

// Allows reports whether the pod "namespace/name" may accept a connection from peer, or open a connection to peer. The
// port is the destination port. A flow between two pods must pass both the sender's egress rules and the receiver's
// ingress rules.
//
// Each call resolves the pod's rules, so a data plane should program [Firewall.Rules], or call
// [Firewall.AllowsPacket].
func (f *Firewall) Allows(pod string, direction Direction, peer netip.Addr, protocol ksrv1.Protocol, port uint16) bool {
	rule, _ := decide(f.withPeer(f.Rules(pod, direction), peer), protocol, port)
	return rule.Allow
}

// AllowsPacket gives the verdict of [Firewall.Allows] for the pod at the address local, fast enough for each packet. If no
// pod has that address, or two report it, the verdict is a denial. For ICMP and other protocols without ports, pass
// PROTOCOL_UNRECOGNIZED.
//
// The first call builds an index, unless a snapshot has done so. After that, no call allocates.
func (f *Firewall) AllowsPacket(local netip.Addr, direction Direction, peer netip.Addr, protocol ksrv1.Protocol, port uint16) bool {
	return f.packetIndex().allows(local.Unmap().WithZone(""), direction, peer.Unmap().WithZone(""), protocol, port)
}

func (f *Firewall) packetIndex() *packetIndex {
	f.indexOnce.Do(f.buildIndex)
	return f.packets
}

func (f *Firewall) buildIndex() {
	f.packets = &packetIndex{}
	for pod := range f.pods.Values() {
		f.packets.replacePod(f.epoch, nil, pod)
	}
	for set, policies := range f.policies.All() {
		f.packets.setPolicies(f.epoch, set, policies.Values())
	}
	for set, members := range f.members.All() {
		for member := range members.Values() {
			f.packets.replaceMember(f.epoch, set, nil, member)
		}
	}
}

// withPeer returns the rules that match the peer.
func (f *Firewall) withPeer(rules []Rule, peer netip.Addr) (matching []Rule) {
	peer = peer.Unmap().WithZone("")
	for _, rule := range rules {
		if slices.ContainsFunc(rule.Sets, func(set string) bool { return f.addresses.Get(set).Get(peer) > 0 }) || blockContains(rule.Ranges, peer) {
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
		if name, ok := strings.CutPrefix(e.key, f.nodePrefix); ok {
			if f.setPod(name, entry.GetPod()) {
				pods[name] = true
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
	if f.packets != nil {
		for set := range changedPolicySets {
			f.packets.setPolicies(f.epoch, set, f.policies.Get(set).Values())
		}
	}
	for set, policies := range f.policies.All() {
		for policy := range policies.Values() {
			if len(sets) > 0 && policy.resolvesMembers(sets) {
				changedPolicySets[set] = true
			}
		}
	}
	for name, pod := range f.pods.All() {
		if slices.ContainsFunc(pod.PolicySets, func(set string) bool { return changedPolicySets[set] }) {
			pods[name] = true
		}
	}
	batch.FirewallPods = slices.Sorted(maps.Keys(pods))
	batch.FirewallSets = slices.Sorted(maps.Keys(sets))
}

// setPod stores the pod, or deletes the entry if the pod is nil. It reports whether anything changed. setPolicy and
// setMember work in the same way.
func (f *Firewall) setPod(name string, pod *ksrv1.FirewallEntry_Pod) bool {
	old := f.pods.Get(name)
	if proto.Equal(old, pod) {
		return false
	}
	replace(&f.pods, f.epoch, name, pod)
	if f.packets != nil {
		f.packets.replacePod(f.epoch, old, pod)
	}
	return true
}

func (f *Firewall) setPolicy(set, name string, policy *ksrv1.FirewallEntry_Policy) bool {
	old := f.policies.Get(set).Get(name)
	if old == nil && policy == nil || old != nil && proto.Equal(old.stored, policy) {
		return false
	}
	var prepared *preparedPolicy
	if policy != nil {
		prepared = preparePolicy(policy)
	}
	cow.Update(&f.policies, f.epoch, set, func(policies *cow.Map[string, *preparedPolicy]) { replace(policies, f.epoch, name, prepared) })
	return true
}

func (f *Firewall) setMember(set, name string, member *ksrv1.FirewallEntry_Member) bool {
	old := f.members.Get(set).Get(name)
	if proto.Equal(old, member) {
		return false
	}
	cow.Update(&f.members, f.epoch, set, func(members *cow.Map[string, *ksrv1.FirewallEntry_Member]) { replace(members, f.epoch, name, member) })
	cow.Update(&f.addresses, f.epoch, set, func(counts *cow.Map[netip.Addr, int]) {
		for _, addr := range Addrs(old.GetIps()) {
			replace(counts, f.epoch, addr, counts.Get(addr)-1)
		}
		for _, addr := range Addrs(member.GetIps()) {
			replace(counts, f.epoch, addr, counts.Get(addr)+1)
		}
	})
	if f.packets != nil {
		f.packets.replaceMember(f.epoch, set, old, member)
	}
	return true
}

// replace sets an entry, or deletes it if the value is zero.
func replace[K, V comparable](m *cow.Map[K, V], now cow.Epoch, key K, value V) {
	if value == *new(V) {
		m.Delete(now, key)
	} else {
		m.Set(now, key, value)
	}
}
