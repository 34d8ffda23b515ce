package ksr

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	lateAfter = time.Second
	// Without heartbeats, a current state is at most about this old.
	oldestCurrent = 20 * time.Second
)

// A span is a range of Unix milliseconds. Where it belongs to an update, the changes happened at some time in it, and
// others may have come and gone. While the view is stale, it starts at the last time that the view knows all about.
type span struct{ start, end int64 }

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
	revision     int64
	stale        *StaleError
	currentUntil time.Time
	// The mailbox fills this in.
	span span
}

// A mailbox merges the updates that wait for a view, so a slow caller never blocks the follower. Each key appears at
// most once.
type mailbox struct {
	ready   chan struct{}
	log     *slog.Logger
	started time.Time
	// onDisconnect is nil unless the view has a state file.
	onDisconnect          func()
	reconnects, fullReads atomic.Int64

	mu        sync.Mutex
	last      update
	edits     map[string]edit
	delivered map[string]struct{}
	span      span
	// The last current state had every change up to this time, in Unix milliseconds.
	knownUntil int64
	// The next state brings what happened while no watch was open.
	expectsReplay bool
	// A state that is current at the deadline is reported as behind. The follower may be waiting for etcd at the time.
	deadline time.Time
	timer    *time.Timer
}

func newMailbox(ctx context.Context, log *slog.Logger) *mailbox {
	m := &mailbox{ready: make(chan struct{}, 1), log: log, started: time.Now(), edits: map[string]edit{}, delivered: map[string]struct{}{}}
	m.timer = time.AfterFunc(math.MaxInt64, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if ctx.Err() == nil && m.last.stale == nil && !time.Now().Before(m.deadline) {
			m.merge(update{stale: &StaleError{Err: ErrBehind}})
		}
	})
	m.timer.Stop()
	return m
}

// post adds a state. If it is current, it stays so until the deadline at the latest.
func (m *mailbox) post(u update, deadline time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.merge(u)
	m.deadline = deadline
	m.timer.Reset(time.Until(deadline))
}

// report reports staleness without changing the view's objects.
func (m *mailbox) report(stale *StaleError) {
	if m.onDisconnect != nil && errors.Is(stale, ErrDisconnected) {
		m.onDisconnect()
	}
	m.post(update{stale: stale}, time.Time{})
}

func (m *mailbox) isCurrent() bool { return m.staleReason() == nil }

// staleReason says how the follower is doing, whether or not the view has taken its updates.
func (m *mailbox) staleReason() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.last.stale != nil {
		return m.last.stale.Err
	} else if m.last.revision == 0 {
		return ErrDisconnected
	}
	return nil
}

// expectState brings the deadline forward, because changes may be waiting.
func (m *mailbox) expectState() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if due := time.Now().Add(lateAfter); due.Before(m.deadline) {
		m.deadline = due
		m.timer.Reset(time.Until(due))
	}
}

// noteWatch notes that a watch has opened, which starts from a poll that was sent at polled. After a slow read, the
// watch's first changes can be much older than their arrival.
func (m *mailbox) noteWatch(polled time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.expectsReplay = m.expectsReplay || time.Since(polled) > lateAfter
}

func (m *mailbox) extendSpan(u update, now time.Time) {
	staysCurrent := m.knownUntil != 0 && m.last.stale == nil && u.stale == nil && !m.expectsReplay
	m.expectsReplay = false
	if !staysCurrent || len(u.edits) > 0 {
		start := now.UnixMilli()
		if !staysCurrent {
			start = min(start, m.knownUntil)
		}
		if m.span != (span{}) {
			start = min(start, m.span.start)
		}
		m.span = span{start, now.UnixMilli()}
	}
	if u.stale == nil {
		m.knownUntil = cmp.Or(u.currentUntil, now.Add(-oldestCurrent)).UnixMilli()
	}
}

func (m *mailbox) merge(u update) {
	m.extendSpan(u, time.Now())
	for _, e := range u.edits {
		if _, delivered := m.delivered[e.key]; e.deleted && !delivered {
			delete(m.edits, e.key)
		} else {
			m.edits[e.key] = e
		}
	}
	switch {
	case u.stale == nil && m.last.stale != nil:
		m.log.Info("ksr: the view is current")
	case u.stale == nil:
	case m.last.stale != nil:
		u.stale.Since = m.last.stale.Since
	case m.last.revision == 0 && (u.stale.Since.IsZero() || u.stale.Since.After(m.started)):
		u.stale.Since = m.started
	case u.stale.Since.IsZero() || u.stale.Since.After(time.Now()):
		u.stale.Since = time.Now()
	}
	if u.stale != nil && !sameReason(m.last.stale, u.stale) {
		m.log.Warn("ksr: the view may be out of date", "err", u.stale)
	}
	m.last = update{revision: cmp.Or(u.revision, m.last.revision), stale: u.stale, currentUntil: cmp.Or(u.currentUntil, m.last.currentUntil)}
	raise(m.ready)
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
	taken := update{edits, m.last.revision, m.last.stale, m.last.currentUntil, m.span}
	m.span = span{}
	return taken
}
