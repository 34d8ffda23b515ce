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

// A scope is keys that a view holds, and the reflectors whose markers vouch for them.
type scope struct {
	keys    keyRange
	writers []writerName
	// links gives the further prefixes that a value names. They are followed while some value names them.
	links func(key string, value []byte) []string
}

type writerName struct{ home, folder string }

// merge gives scopes that cover the same keys, and of which no two overlap.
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

// A span is what etcd holds in a range of keys.
type span struct {
	keyRange
	// scope is nil for markers.
	scope *scope
	keys  contents
	// cursor is the revision up to which it has every change.
	cursor int64
	// heard is that of its watcher's last event. Progress can come early, so it may be lower.
	heard int64
	// latest is the key that changed last, which is what a restored backup is surest to differ in.
	latest string
	// changed has the keys that have not been passed on, held deletes included.
	changed map[string]struct{}
	// links has what each key that was passed on names.
	links map[string][]string
}

func newSpan(keys keyRange, s *scope) *span {
	return &span{keyRange: keys, scope: s, keys: contents{}, changed: map[string]struct{}{}, links: map[string][]string{}}
}

func (s *span) isLinked() bool { return s.scope != nil && s.scope.keys != s.keyRange }

func (s *span) touch(key string) {
	if s.scope != nil {
		s.changed[key] = struct{}{}
	}
}

// apply takes one reply of its watcher.
func (s *span) apply(events []*mvccpb.Event) error {
	known := s.heard
	for _, event := range events {
		kv := event.Kv
		if kv.ModRevision <= known {
			continue
		}
		key := string(kv.Key)
		old, existed := s.keys[key]
		switch {
		case event.Type == mvccpb.DELETE && existed:
			delete(s.keys, key)
		case event.Type == mvccpb.PUT && (existed && kv.Version == old.Version+1 || !existed && kv.Version == 1):
			s.keys[key] = kv
		default:
			return errReplaced
		}
		s.heard, s.cursor, s.latest = kv.ModRevision, max(s.cursor, kv.ModRevision), key
		s.touch(key)
	}
	return nil
}

// replace takes what was read at a revision. Another store may have the same revision for another value, so
// every key counts as changed.
func (s *span) replace(keys contents, revision int64) {
	for key := range s.keys {
		s.touch(key)
	}
	s.keys, s.cursor, s.latest = keys, revision, ""
	for key, kv := range keys {
		if s.latest == "" || kv.ModRevision > keys[s.latest].ModRevision {
			s.latest = key
		}
		s.touch(key)
	}
}

// contradicts reports whether a read shows a past that is not the one that was followed.
func (s *span) contradicts(keys contents, revision int64) bool {
	for key, kv := range keys {
		if kv.ModRevision <= s.cursor && kv.ModRevision != s.modRevision(key) {
			return true
		}
	}
	return revision < s.cursor
}

func (s *span) modRevision(key string) int64 {
	if kv := s.keys[key]; kv != nil {
		return kv.ModRevision
	}
	return 0
}

// read gives the contents of each span at one revision, where 0 is the latest, and that revision.
func read(ctx context.Context, etcd clientv3.KV, spans []*span, revision int64) ([]contents, int64, error) {
	all := make([]contents, len(spans))
	for i, s := range spans {
		all[i] = contents{}
		for start, limit, more := s.start, firstPageKeys, true; more; {
			page, err := get(ctx, etcd, start, clientv3.WithRange(s.end), clientv3.WithRev(revision), clientv3.WithLimit(int64(limit)))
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
