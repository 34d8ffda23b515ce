package ksr

import (
	"fmt"
	"iter"
	"time"

	"example.com/ksr/internal/cow"
)

// A state is what a [View] and a [Snapshot] hold.
type state struct {
	tables       []anyTable
	firewall     *Firewall
	revision     int64
	stale        *StaleError
	currentUntil time.Time
	started      time.Time
}

// A Snapshot is a view's state that never changes, so any goroutine can read it. It shares whatever has not changed with
// the view and with other snapshots. See [SnapshotObjects] and [SnapshotGet].
type Snapshot struct{ state }

// Snapshot returns the state as of the last batch. Call it where you call [View.Next]. The first snapshot of a firewall
// builds the index for [Firewall.AllowsPacket], and the view then keeps that up to date.
func (v *View) Snapshot() *Snapshot {
	frozen := &Snapshot{v.state}
	frozen.tables = nil
	for _, t := range v.tables {
		frozen.tables = append(frozen.tables, t.snapshot())
	}
	if v.firewall != nil {
		frozen.firewall = v.firewall.snapshot()
	}
	return frozen
}

// HasState reports whether [View.Next] has delivered a state. There is no state until every kind has been complete, so
// an empty state really means that there are no objects.
func (s *state) HasState() bool { return s.revision > 0 }

// Revision returns the etcd revision of the state. It decreases only when the view moves to another store.
func (s *state) Revision() int64 { return s.revision }

// CurrentUntil returns a time, on ksr's clock, such that the state has every change that ksr had received by then. A
// view's time advances while you wait in [View.Next], even if no batch comes. It is zero until the view has read a
// heartbeat.
func (s *state) CurrentUntil() time.Time { return s.currentUntil }

// Stale returns a [*StaleError] if the state is not current.
func (s *state) Stale() error {
	if s.stale != nil {
		return s.stale
	} else if s.revision == 0 {
		return &StaleError{Err: ErrDisconnected, Since: s.started}
	}
	return nil
}

// Firewall returns nil unless the view was started with [ForFirewall].
func (s *state) Firewall() *Firewall { return s.firewall }

// Addresses returns nil unless the view was started with [ForAddresses].
func (s *state) Addresses() *Addresses { return find[*Addresses](s.tables) }

// Objects returns the objects of a kind in no particular order. If T is []byte, it returns the custom keys. It panics
// if the view was not started with that kind, because an empty result would suggest that no such objects exist.
func Objects[T Value](v *View) iter.Seq2[string, T] { return values[T](&v.state).All() }

// Get returns one of the [Objects] by its key.
func Get[T Value](v *View, key string) (T, bool) { return values[T](&v.state).Lookup(key) }

// SnapshotObjects works like [Objects], for a snapshot.
func SnapshotObjects[T Value](s *Snapshot) iter.Seq2[string, T] { return values[T](&s.state).All() }

// SnapshotGet works like [Get], for a snapshot.
func SnapshotGet[T Value](s *Snapshot, key string) (T, bool) { return values[T](&s.state).Lookup(key) }

func values[T any](s *state) *cow.Map[string, T] {
	t := find[*table[T]](s.tables)
	if t == nil {
		panic(fmt.Sprintf("ksr: this view was not started with %T", *new(T)))
	}
	return &t.values
}
