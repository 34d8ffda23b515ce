package ksr

import (
	"errors"
	"slices"
	"strings"

	"example.com/ksr/internal/kinds"
	"example.com/ksr/ksrv1"
)

const (
	policySets = "sets/policies/"
	peerSets   = "sets/peers/"
)

func inSet(key, folder string) (set, name string, ok bool) {
	if rest, ok := strings.CutPrefix(key, folder); ok {
		return strings.Cut(rest, "/")
	}
	return "", "", false
}

func (f *Firewall) decode(key string, value []byte) (*ksrv1.FirewallEntry, error) {
	entry := &ksrv1.FirewallEntry{}
	if err := kinds.Decode(value, entry); err != nil {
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
