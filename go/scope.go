package ksr

import (
	"cmp"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
)

type keyRange struct{ start, end string }

func prefixRange(prefix string) keyRange { return keyRange{prefix, clientv3.GetPrefixRangeEnd(prefix)} }

func oneKey(key string) keyRange { return keyRange{key, key + "\x00"} }

func (r keyRange) contains(key string) bool { return r.start <= key && key < r.end }

// A scope is a key range that a view holds, with the reflectors whose markers say whether the range is complete.
type scope struct {
	keys    keyRange
	writers []writerName
	// links returns the further prefixes that a value names. Each prefix is followed while some value names it.
	links func(key string, value []byte) []string
	// The keys of an atomic scope only make sense together, so the view gets none while they are changed or repaired.
	isAtomic bool
	// The keys are those of this node, so its name may be misspelt if there are none.
	node string
}

type writerName struct{ clusterPrefix, folder string }

// merge merges nested scopes, so that the result covers the same keys without overlaps.
func merge(scopes []scope) (merged []scope) {
	outerFirst := func(a, b scope) int {
		return cmp.Or(cmp.Compare(a.keys.start, b.keys.start), cmp.Compare(b.keys.end, a.keys.end))
	}
	for _, s := range slices.SortedFunc(slices.Values(scopes), outerFirst) {
		if last := len(merged) - 1; last >= 0 && merged[last].keys.contains(s.keys.start) {
			merged[last].writers = slices.Concat(merged[last].writers, s.writers)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}
