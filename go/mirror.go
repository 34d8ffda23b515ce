package ksr

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	requestTimeout = 3 * time.Second
	firstPageKeys  = 64
	pageBytes      = 2 << 20
)

var errReplaced = errors.New("the store has been wiped or restored")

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

type contents = map[string]*mvccpb.KeyValue

// A mirror is a copy of what etcd holds in a key range.
type mirror struct {
	keyRange
	// scope is nil for markers.
	scope *scope
	keys  contents
	// The mirror has every change up to the revision in cursor.
	cursor int64
	// lastEvent is the revision of the watcher's last event. It may be lower than cursor, because a progress
	// notification can overtake events.
	lastEvent int64
	// latest is the key that changed last, so it is the key most likely to differ in a restored backup.
	latest string
	// changed has the keys whose changes have not been delivered, including the deletes that are held back.
	changed map[string]struct{}
	// links maps each delivered key to the prefixes that its value names.
	links map[string][]string
}

func newMirror(keys keyRange, s *scope) *mirror {
	return &mirror{keyRange: keys, scope: s, keys: contents{}, changed: map[string]struct{}{}, links: map[string][]string{}}
}

func (m *mirror) isLinked() bool { return m.scope != nil && m.scope.keys != m.keyRange }

func (m *mirror) touch(key string) {
	if m.scope != nil {
		m.changed[key] = struct{}{}
	}
}

// apply applies one response of the mirror's watcher.
func (m *mirror) apply(events []*mvccpb.Event) error {
	known := m.lastEvent
	for _, event := range events {
		kv := event.Kv
		if kv.ModRevision <= known {
			continue
		}
		key := string(kv.Key)
		old, existed := m.keys[key]
		switch {
		case event.Type == mvccpb.DELETE && existed:
			delete(m.keys, key)
		case event.Type == mvccpb.PUT && (existed && kv.Version == old.Version+1 || !existed && kv.Version == 1):
			m.keys[key] = kv
		default:
			return errReplaced
		}
		m.lastEvent, m.cursor, m.latest = kv.ModRevision, max(m.cursor, kv.ModRevision), key
		m.touch(key)
	}
	return nil
}

// replace sets the contents to the keys that were read at a revision. A replaced store may have a different value at
// the same revision, so every key counts as changed.
func (m *mirror) replace(keys contents, revision int64) {
	for key := range m.keys {
		m.touch(key)
	}
	m.keys, m.cursor, m.latest = keys, revision, ""
	for key, kv := range keys {
		if m.latest == "" || kv.ModRevision > keys[m.latest].ModRevision {
			m.latest = key
		}
		m.touch(key)
	}
}

// contradicts reports whether a read contradicts the history that the mirror has followed.
func (m *mirror) contradicts(keys contents, revision int64) bool {
	for key, kv := range keys {
		if kv.ModRevision <= m.cursor && kv.ModRevision != m.modRevision(key) {
			return true
		}
	}
	return revision < m.cursor
}

func (m *mirror) modRevision(key string) int64 {
	if kv := m.keys[key]; kv != nil {
		return kv.ModRevision
	}
	return 0
}

// read reads the key range of each mirror at one revision, where 0 means the latest. It returns the contents and the
// revision that it used.
func read(ctx context.Context, etcd clientv3.KV, mirrors []*mirror, revision int64) ([]contents, int64, error) {
	all := make([]contents, len(mirrors))
	for i, m := range mirrors {
		all[i] = contents{}
		for start, limit, more := m.start, firstPageKeys, true; more; {
			page, err := get(ctx, etcd, start, clientv3.WithRange(m.end), clientv3.WithRev(revision), clientv3.WithLimit(int64(limit)))
			if err != nil {
				return nil, 0, err
			}
			size := 1
			for _, kv := range page.Kvs {
				size += len(kv.Key) + len(kv.Value)
				all[i][string(kv.Key)], start = kv, string(kv.Key)+"\x00"
			}
			limit = min(1+pageBytes*len(page.Kvs)/size, 10_000)
			revision, more = cmp.Or(revision, page.Header.Revision), page.More
		}
	}
	return all, revision, nil
}

func get(ctx context.Context, etcd clientv3.KV, key string, options ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return etcd.Get(ctx, key, options...)
}
