package ksr

import (
	"cmp"
	"maps"
	"slices"
	"sync"
)

type edit struct {
	key     string
	value   []byte
	deleted bool
	// revision is 0 for a delete.
	revision int64
}

type update struct {
	edits []edit
	// revision is 0 until there is a state.
	revision int64
	stale    *StaleError
}

// A mailbox merges the updates that wait for a view, so a slow caller never blocks the follower. Each key appears at
// most once.
type mailbox struct {
	ready chan struct{}

	mu        sync.Mutex
	edits     map[string]edit
	delivered map[string]struct{}
	revision  int64
	stale     *StaleError
}

func newMailbox() *mailbox {
	return &mailbox{ready: make(chan struct{}, 1), edits: map[string]edit{}, delivered: map[string]struct{}{}}
}

func (m *mailbox) post(u update) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, e := range u.edits {
		if _, delivered := m.delivered[e.key]; e.deleted && !delivered {
			delete(m.edits, e.key)
		} else {
			m.edits[e.key] = e
		}
	}
	m.revision, m.stale = u.revision, u.stale
	select {
	case m.ready <- struct{}{}:
	default:
	}
}

// take returns the deletes first, and then the puts in revision order, because a new object may have taken over the
// address of an old object.
func (m *mailbox) take() update {
	m.mu.Lock()
	defer m.mu.Unlock()
	edits := slices.SortedFunc(maps.Values(m.edits), func(a, b edit) int {
		return cmp.Or(cmp.Compare(a.revision, b.revision), cmp.Compare(a.key, b.key))
	})
	m.edits = map[string]edit{}
	for _, e := range edits {
		if e.deleted {
			delete(m.delivered, e.key)
		} else {
			m.delivered[e.key] = struct{}{}
		}
	}
	return update{edits, m.revision, m.stale}
}
