package ksr

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// trustTimeout is longer than a lease, so a live marker that outlasts it cannot come from a backup.
const trustTimeout = time.Minute

// A cause says why all keys must be read. If two causes apply, the greater value wins.
type cause int

const (
	none cause = iota
	// missedUpdates means that the store seems to be the same, but the follower cannot get the changes that it missed.
	missedUpdates
	// replaced means that the store was wiped or restored, so even its markers may be old.
	replaced
	starting
)

func (f *follower) startOver(why cause) {
	f.reload, f.checkpoint = max(f.reload, why), nil
	f.distrustMarkers()
}

func (f *follower) distrustMarkers() {
	f.steadySince = time.Now()
	for _, w := range f.writers {
		w.seenWriting = false
	}
}

// blockingWriter returns a writer whose markers do not yet allow the store to be read, or nil.
func (f *follower) blockingWriter() *writer {
	isSteady := time.Since(f.steadySince) > trustTimeout
	for _, w := range f.writers {
		term, isLive := w.term()
		// A new leader's clock may be behind the previous leader's clock, so comparing terms is not enough.
		isActive := w.isComplete() && (w.seenWriting || term > w.knownTerm)
		// Without a complete marker, deletes are held back anyway. A store that stays incomplete must still deliver its
		// puts.
		isTrusted := isActive || isSteady && (isLive || !w.isComplete())
		if f.reload == starting && !w.isComplete() || f.reload == replaced && !isTrusted {
			return w
		}
	}
	return nil
}

// load reads all keys, once the markers allow it. It may return nil with the reload still pending.
func (f *follower) load(ctx context.Context) error {
	if err := f.readMarkers(ctx); err != nil {
		return err
	}
	if err := f.awaitMarkers(ctx); err != nil {
		return err
	}
	// All readers get here at the same time, unless they have only just started, so each waits for a random time.
	if f.reload != starting || f.reported.stale != nil && !errors.Is(f.reported.stale, ErrDisconnected) {
		keys, reason := 0, ErrIncomplete
		for _, m := range f.objects {
			keys += len(m.keys)
		}
		if f.reload == missedUpdates {
			reason = ErrBehind
		}
		f.reportStale(&StaleError{Err: reason})
		sleep(ctx, rand.N(min(2*time.Second+time.Duration(keys)*time.Millisecond, 30*time.Second)))
	}

	if err := f.waitForAdmission(ctx); err != nil {
		return err
	}
	mirrors, markers := f.mirrors(), len(f.markers())
	found, revision, err := read(ctx, f.etcd, mirrors, 0)
	if err != nil {
		return err
	}
	f.takeMarkers(found[:markers], revision)
	for i, m := range mirrors {
		if f.reload == missedUpdates && i >= markers && m.contradicts(found[i], revision) {
			f.reload = replaced
		}
	}
	if f.blockingWriter() != nil {
		return nil
	}
	for i, m := range mirrors {
		m.replace(found[i], revision)
	}
	f.reload = none
	f.trustTerms()
	return f.settle(ctx, nil)
}

// checkRole finds out which behind markers the etcd role covers. A role that was created for an older ksr covers none.
func (f *follower) checkRole(ctx context.Context) error {
	for _, w := range f.writers {
		_, err := get(ctx, f.etcd, w.lag.start)
		if err != nil && !errors.Is(err, rpctypes.ErrPermissionDenied) {
			return err
		}
		if canReadLag := err == nil; canReadLag != w.canReadLag {
			w.canReadLag, f.checkpoint = canReadLag, nil
			w.lag.replace(contents{}, 0)
			if canReadLag {
				f.reload = max(f.reload, missedUpdates)
			}
		}
	}
	return nil
}

func (f *follower) readMarkers(ctx context.Context) error {
	found, revision, err := read(ctx, f.etcd, f.markers(), 0)
	if err == nil {
		f.takeMarkers(found, revision)
	}
	return err
}

func (f *follower) takeMarkers(found []contents, revision int64) {
	for i, m := range f.markers() {
		for _, w := range f.writers {
			if w.status == m && !sameContents(m.keys, found[i]) {
				f.steadySince, w.seenWriting = time.Now(), false
			}
		}
		m.replace(found[i], revision)
	}
}

// awaitMarkers watches the markers until they allow the store to be read.
func (f *follower) awaitMarkers(ctx context.Context) error {
	w := f.blockingWriter()
	if w == nil {
		return nil
	}
	stale := &StaleError{Err: ErrIncomplete, Prefix: w.prefixes[0]}
	if others := f.otherClusters(ctx); len(others) > 0 {
		stale = &StaleError{Err: fmt.Errorf("%w; it has %q", ErrUnknownCluster, others), Prefix: f.clusterPrefix(f.cluster)}
	}
	f.reportStale(stale)
	watchers, err := openStream(ctx, f.etcd, f.markers())
	if err != nil {
		return err
	}
	defer watchers.close(nil)
	for readAgain := time.Now().Add(probeEvery); f.blockingWriter() != nil; {
		n, err := watchers.next(readAgain)
		if err != nil {
			return err
		} else if n == nil {
			// The store may have gone silent, or have been replaced behind the proxy.
			return errRestart
		}
		for _, w := range f.writers {
			if n.mirror == w.status {
				known := w.status.cursor
				if err := w.status.apply(n.reply.Events); err != nil {
					return err
				}
				if w.status.cursor > known {
					f.steadySince, w.seenWriting = time.Now(), w.seenWriting || w.status.keys[w.status.latest] != nil
				}
			}
		}
	}
	return nil
}

// otherClusters returns the names of up to 20 other clusters, if the view is starting and etcd has no keys of the
// view's own cluster.
func (f *follower) otherClusters(ctx context.Context) (names []string) {
	if f.reload != starting {
		return nil
	}
	if own, err := get(ctx, f.etcd, f.clusterPrefix(f.cluster), clientv3.WithPrefix(), clientv3.WithCountOnly()); err != nil || own.Count > 0 {
		return nil
	}
	all := prefixRange(f.root + "/v1/")
	for start := all.start; len(names) < 20; {
		page, err := get(ctx, f.etcd, start, clientv3.WithRange(all.end), clientv3.WithLimit(1), clientv3.WithKeysOnly())
		if err != nil || len(page.Kvs) == 0 {
			break
		}
		name, _, _ := strings.Cut(string(page.Kvs[0].Key)[len(all.start):], "/")
		names, start = append(names, name), max(prefixRange(f.clusterPrefix(name)).end, string(page.Kvs[0].Key)+"\x00")
	}
	if slices.Contains(names, f.cluster) {
		return nil
	}
	return slices.DeleteFunc(names, func(name string) bool { return !dnsName.MatchString(name) })
}
