package ksr

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"maps"
	"math/rand/v2"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A View holds a state that follows etcd. The state changes only in [View.Next], so one goroutine can use the view
// without locks. Do not modify the objects that the view returns.
type View struct {
	settings
	scopes       []scope
	tables       []anyTable
	firewall     *Firewall
	mailbox      *mailbox
	ctx          context.Context
	revision     int64
	stale        *StaleError
	currentUntil time.Time
}

// A Batch holds everything that changed between one state of a view and the next. See [Changes].
type Batch struct {
	// First says that this batch brought the view's first state, in which every object is new.
	First bool
	// Stale is a [*StaleError] if the view is not current after this batch.
	Stale error
	// Undecodable lists the values that could not be decoded. The view keeps the previous version of such an object.
	// The firewall fails closed instead: it drops such a pod or peer, and takes such a policy to deny everything.
	Undecodable []*DecodeError
	// FirewallPods lists the pods that were added or removed, or whose rules may have changed. FirewallSets lists the
	// sets whose members have changed.
	FirewallPods, FirewallSets []string
	changes                    []any
}

// A Change describes one item that was added, modified or removed. Old is nil for an addition, and New is nil for a
// removal.
type Change[T any] struct {
	// Key is "namespace/name", or "name". Under a custom prefix, it is the whole key.
	Key      string
	Old, New T
}

// Follow starts a view, which follows etcd until ctx ends or the client is closed. It returns an error only for a
// client or an option that cannot work. A problem with etcd is reported in [Batch.Stale] instead.
//
// The view opens its own connection to one of the client's endpoints, with the client's settings.
func Follow(ctx context.Context, etcd *clientv3.Client, options ...Option) (*View, error) {
	ctx, cancel := context.WithCancel(ctx)
	v, err := newView(ctx, options)
	if err == nil && (etcd == nil || etcd.ActiveConnection() == nil) {
		err = errors.New("the etcd client has no connection; create it with clientv3.New")
	}
	if err != nil {
		cancel()
		return nil, fmt.Errorf("ksr: %w", err)
	}
	stop := context.AfterFunc(etcd.Ctx(), cancel)
	f := &follower{
		settings: v.settings, mirror: newMirror(v.scopes), mailbox: v.mailbox, endpoints: etcd.Endpoints,
		dial:   func(ctx context.Context, endpoint string) (connection, error) { return dial(ctx, etcd, endpoint) },
		random: rand.New(rand.NewPCG(rand.Uint64(), 0)), jitter: rand.Float64(),
	}
	go func() {
		defer stop()
		f.run(ctx)
	}()
	return v, nil
}

func newView(ctx context.Context, options []Option) (*View, error) {
	v := &View{settings: settings{"/ksr", "default", slog.Default()}, ctx: ctx}
	for _, option := range options {
		if option.set != nil {
			option.set(&v.settings)
		}
	}
	v.mailbox = newMailbox(ctx, v.log)
	err := checkName("cluster", v.cluster)
	if !strings.HasPrefix(v.root, "/") {
		err = fmt.Errorf(`the root %q must be a path, such as "/ksr"`, v.root)
	}
	for _, option := range options {
		if option.hold != nil {
			err = errors.Join(err, option.hold(v))
		}
	}
	if err == nil && len(v.scopes) == 0 {
		err = errors.New("the view is empty; name a kind, such as with All")
	}
	return v, err
}

// Next waits for a change and applies it to the state. A slow caller gets larger batches. Next fails only when ctx or
// the view's own context has ended.
func (v *View) Next(ctx context.Context) (*Batch, error) {
	for v.ctx.Err() == nil {
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-v.ctx.Done():
		case <-v.mailbox.ready:
			if batch := v.apply(v.mailbox.take()); batch != nil {
				return batch, nil
			}
		}
	}
	return nil, v.ctx.Err()
}

// Batches calls [View.Next] until the view's context ends.
func (v *View) Batches() iter.Seq[*Batch] {
	return func(yield func(*Batch) bool) {
		for {
			if batch, err := v.Next(v.ctx); err != nil || !yield(batch) {
				return
			}
		}
	}
}

// HasState reports whether [View.Next] has delivered a state. There is no state until every kind has been complete, so
// an empty state really means that there are no objects.
func (v *View) HasState() bool { return v.revision > 0 }

// Revision returns the etcd revision of the state. It decreases only when the view moves to another store.
func (v *View) Revision() int64 { return v.revision }

// CurrentUntil returns a time, on ksr's clock, such that the state has every change that ksr had received by then. The
// time advances while you wait in [View.Next], even if no batch comes. It is zero until the view has read a heartbeat.
func (v *View) CurrentUntil() time.Time { return v.currentUntil }

// Stale returns a [*StaleError] if the state is not current.
func (v *View) Stale() error {
	if v.stale != nil {
		return v.stale
	} else if v.revision == 0 {
		return &StaleError{Err: ErrDisconnected, Since: v.mailbox.started}
	}
	return nil
}

// Firewall returns nil unless the view was started with [ForFirewall].
func (v *View) Firewall() *Firewall { return v.firewall }

// Objects returns the objects of a kind in no particular order. If T is []byte, it returns the custom keys. It panics
// if the view was not started with that kind, because an empty result would suggest that no such objects exist.
func Objects[T Value](v *View) iter.Seq2[string, T] { return maps.All(values[T](v)) }

// Get returns one of the [Objects] by its key.
func Get[T Value](v *View, key string) (T, bool) {
	value, ok := values[T](v)[key]
	return value, ok
}

// Changes returns a batch's changes to one kind, with the removals first. If T is []byte, it returns the changes to the
// custom keys. A kind that the view does not hold has no changes.
func Changes[T Value](batch *Batch) []Change[T] { return find[[]Change[T]](batch.changes) }

func values[T any](v *View) map[string]T {
	t := find[*table[T]](v.tables)
	if t == nil {
		panic(fmt.Sprintf("ksr: this view was not started with %T", *new(T)))
	}
	return t.values
}

// apply returns nil if the caller would see no difference.
func (v *View) apply(u update) *Batch {
	batch := &Batch{First: v.revision == 0 && u.revision > 0}
	for _, t := range v.tables {
		t.apply(u.edits, batch)
	}
	if v.firewall != nil {
		v.firewall.apply(u.edits, batch)
	}
	for _, err := range batch.Undecodable {
		v.log.Warn("ksr: a value cannot be decoded", "key", err.Key, "err", err.Err)
	}
	asBefore := sameReason(v.stale, u.stale)
	v.revision = u.revision
	v.stale = u.stale
	v.currentUntil = u.currentUntil
	batch.Stale = v.Stale()
	changeCount := len(batch.changes) + len(batch.Undecodable) + len(batch.FirewallPods) + len(batch.FirewallSets)
	if asBefore && changeCount == 0 && !batch.First {
		return nil
	}
	return batch
}
