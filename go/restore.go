package ksr

import (
	"bytes"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"example.com/ksr/internal/saved"
)

// A saved state fits a mirror only if both have the same result of describeScope.
func describeScope(m *mirror) (scope []string) {
	for _, each := range m.scopes {
		if each.keys == oneKey(each.keys.start) {
			scope = append(scope, each.keys.start)
		} else {
			scope = append(scope, each.keys.start+"*")
		}
	}
	for _, w := range m.writers {
		scope = append(scope, w.status+"*")
	}
	slices.Sort(scope)
	return scope
}

// restore fills a mirror from a saved state, with its revision and markers. To the follower, a restart is therefore a
// long disconnect: it resumes on the same store, and trusts another only after ksr has vouched for it.
func restore(state *saved.State, m *mirror) {
	stored := func(kv *saved.KeyValue) *mvccpb.KeyValue {
		return &mvccpb.KeyValue{Key: kv.Key, Value: kv.Value, ModRevision: kv.ModRevision, Lease: kv.Lease, Version: 1}
	}
	position := func(key string) int {
		i, _ := slices.BinarySearchFunc(state.Keys, []byte(key), func(kv *saved.KeyValue, key []byte) int { return bytes.Compare(kv.Key, key) })
		return i
	}
	m.readFrom(func(start, end string) (found []*mvccpb.KeyValue) {
		for i, last := position(start), position(end); i < last; i++ {
			found = append(found, stored(state.Keys[i]))
		}
		return found
	}, state.Revision)
	m.viaProxy = state.ViaProxy
	m.markers = markers{}
	for _, kv := range state.Markers {
		m.markers[string(kv.Key)] = stored(kv)
	}
}
