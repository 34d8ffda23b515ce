package ksr

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"example.com/ksr/internal/memory"
)

// A View holds a state that follows etcd. The state changes only in [View.Next], so one goroutine can use the view
// without locks. Give other goroutines a [View.Snapshot]. Do not modify the objects that the view returns.
type View struct {
	state
	settings
	scopes  []scope
	mailbox *mailbox
	applied applied
	ctx     context.Context
	// The state from a file is an update of its own, however soon etcd answers.
	restored *update
}

// A Batch holds everything that changed between one state of a view and the next. See [Changes].
type Batch struct {
	// First says that this batch brought the view's first state, in which every object is new.
	First bool
	// Stale is a [*StaleError] if the view is not current after this batch.
	Stale error
	// Undecodable lists the values that could not be decoded. The view keeps the previous version of such an object.
	// The firewall fails closed instead: it drops such a pod or peer, and takes such a policy to deny everything.
	// Such an address counts as contested.
	Undecodable []*DecodeError
	// FirewallPods lists the pods that were added or removed, or whose rules may have changed. FirewallSets lists the
	// sets whose members have changed.
	FirewallPods, FirewallSets []string
	// Addresses lists those for which [Addresses.Get] may have a new answer.
	Addresses []netip.Addr
	span      span
	changes   []any
	receipt   receipt
}

// MarkApplied reports that the data plane now enforces this batch and all earlier ones, for the view's [Metrics]. Any
// goroutine may call it.
func (b *Batch) MarkApplied() { b.receipt.markApplied() }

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
	if err == nil {
		err = v.start(etcd)
	}
	if err != nil {
		cancel()
		return nil, fmt.Errorf("ksr: %w", err)
	}
	stop := context.AfterFunc(etcd.Ctx(), cancel)
	context.AfterFunc(ctx, func() { stop() })
	return v, nil
}

func (v *View) start(etcd *clientv3.Client) error {
	store := memory.Of(etcd)
	if store == nil && (etcd == nil || etcd.ActiveConnection() == nil) {
		return errNoConnection
	} else if err := v.metrics.register(v); err != nil {
		return err
	} else if store != nil {
		v.followMemory(store)
		return nil
	}
	f := &follower{
		settings: v.settings, mirror: newMirror(v.scopes), mailbox: v.mailbox, endpoints: etcd.Endpoints,
		dial:   func(ctx context.Context, endpoint string) (connection, error) { return dial(ctx, etcd, endpoint) },
		random: rand.New(rand.NewPCG(rand.Uint64(), 0)), jitter: rand.Float64(),
	}
	if v.stateFile != nil {
		saver, restored, err := openSaver(*v.stateFile, f.mirror, v.log)
		if err != nil {
			return err
		} else if restored != nil {
			v.mailbox.post(*restored, time.Time{})
			v.restored = new(v.mailbox.take())
		}
		f.saver, v.mailbox.onDisconnect = saver, saver.hurry
		go saver.run(v.ctx)
	}
	go f.run(v.ctx)
	return nil
}

var errNoConnection = errors.New("the etcd client has no connection; create it with Dial or clientv3.New")

func newView(ctx context.Context, options []Option) (*View, error) {
	v := &View{state: state{started: time.Now()}, settings: settings{root: "/ksr", cluster: "default", log: slog.Default()}, ctx: ctx}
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
	if restored := v.restored; restored != nil && v.ctx.Err() == nil {
		v.restored = nil
		return v.apply(*restored), nil
	}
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

// Changes returns a batch's changes to one kind, with the removals first. If T is []byte, it returns the changes to the
// custom keys. A kind that the view does not hold has no changes.
func Changes[T Value](batch *Batch) []Change[T] { return find[[]Change[T]](batch.changes) }

// apply returns nil if the caller would see no difference.
func (v *View) apply(u update) *Batch {
	batch := &Batch{First: v.revision == 0 && u.revision > 0, span: u.span}
	asBefore := sameReason(v.stale, u.stale)
	v.revision = u.revision
	v.stale = u.stale
	v.currentUntil = u.currentUntil
	batch.Stale = v.Stale()
	for _, t := range v.tables {
		t.apply(u.edits, batch)
	}
	if v.firewall != nil {
		v.firewall.apply(u.edits, batch)
	}
	for _, err := range batch.Undecodable {
		v.log.Warn("ksr: a value cannot be decoded", "key", err.Key, "err", err.Err)
	}
	hasChanges := batch.First || len(batch.changes)+len(batch.FirewallPods)+len(batch.FirewallSets) > 0
	batch.receipt = v.applied.deliver(hasChanges, v.currentUntil)
	if asBefore && !hasChanges && len(batch.Undecodable) == 0 {
		return nil
	}
	return batch
}
