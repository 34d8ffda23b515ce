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

// longestDistrust is longer than a lease, so a live marker that lasts this long is no copy from a backup.
const longestDistrust = time.Minute

// A cause is why everything must be read. Of two, the later one here counts.
type cause int

const (
	none cause = iota
	// lostPlace means that the store seems the same, and no longer has the changes that were missed.
	lostPlace
	// replaced means that it was wiped or restored, so even its markers may be old.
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
		w.seenAtWork = false
	}
}

// unfit gives a writer whose keys may not be read yet, or nil.
func (f *follower) unfit() *writer {
	isSteady := time.Since(f.steadySince) > longestDistrust
	for _, w := range f.writers {
		term, isLive := w.term()
		// A new leader's clock may be behind the last one's, so the term alone is not enough.
		isAtWork := w.isComplete() && (w.seenAtWork || term > w.knownTerm)
		// Without complete no delete is believed, and a store that stays so must still give its puts.
		isTrusted := isAtWork || isSteady && (isLive || !w.isComplete())
		if f.reload == starting && !w.isComplete() || f.reload == replaced && !isTrusted {
			return w
		}
	}
	return nil
}

// load reads everything, once the store is fit for it. It may return with the reload still to be done.
func (f *follower) load(ctx context.Context) error {
	if err := f.readMarkers(ctx); err != nil {
		return err
	}
	if err := f.awaitMarkers(ctx); err != nil {
		return err
	}
	// All readers get here together, unless they have only just started.
	if f.reload != starting || f.told.stale != nil && !errors.Is(f.told.stale, ErrDisconnected) {
		keys, reason := 0, ErrIncomplete
		for _, s := range f.objects {
			keys += len(s.keys)
		}
		if f.reload == lostPlace {
			reason = ErrBehind
		}
		f.tellDoubt(&StaleError{Err: reason})
		sleep(ctx, rand.N(min(2*time.Second+time.Duration(keys)*time.Millisecond, 30*time.Second)))
	}

	if err := f.waitForTurn(ctx); err != nil {
		return err
	}
	spans, markers := f.spans(), len(f.markers())
	found, revision, err := read(ctx, f.etcd, spans, 0)
	if err != nil {
		return err
	}
	f.takeMarkers(found[:markers], revision)
	for i, s := range spans {
		if f.reload == lostPlace && i >= markers && s.contradicts(found[i], revision) {
			f.reload = replaced
		}
	}
	if f.unfit() != nil {
		return nil
	}
	for i, s := range spans {
		s.replace(found[i], revision)
	}
	f.reload = none
	f.trustTerms()
	return f.settle(ctx, nil)
}

// checkRole finds out which lag markers the etcd role covers. Roles from before there were any do not.
func (f *follower) checkRole(ctx context.Context) error {
	for _, w := range f.writers {
		_, err := get(ctx, f.etcd, w.lag.start)
		if err != nil && !errors.Is(err, rpctypes.ErrPermissionDenied) {
			return err
		}
		if seeLag := err == nil; seeLag != w.seeLag {
			w.seeLag, f.checkpoint = seeLag, nil
			w.lag.replace(contents{}, 0)
			if seeLag {
				f.reload = max(f.reload, lostPlace)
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
	for i, s := range f.markers() {
		for _, w := range f.writers {
			if w.status == s && !sameContents(s.keys, found[i]) {
				f.steadySince, w.seenAtWork = time.Now(), false
			}
		}
		s.replace(found[i], revision)
	}
}

// awaitMarkers watches the markers until the store is fit to be read.
func (f *follower) awaitMarkers(ctx context.Context) error {
	w := f.unfit()
	if w == nil {
		return nil
	}
	stale := &StaleError{Err: ErrIncomplete, Prefix: w.prefixes[0]}
	if others := f.otherClusters(ctx); len(others) > 0 {
		stale = &StaleError{Err: fmt.Errorf("%w; it has %q", ErrUnknownCluster, others), Prefix: f.home(f.cluster)}
	}
	f.tellDoubt(stale)
	watchers, err := openStream(ctx, f.etcd, f.markers())
	if err != nil {
		return err
	}
	defer watchers.close(nil)
	for readAgain := time.Now().Add(probeEvery); f.unfit() != nil; {
		n, err := watchers.next(readAgain)
		if err != nil {
			return err
		} else if n == nil {
			// The store may have gone silent, or have been replaced behind the proxy.
			return errRestart
		}
		for _, w := range f.writers {
			if n.span == w.status {
				known := w.status.cursor
				if err := w.status.apply(n.reply.Events); err != nil {
					return err
				}
				if w.status.cursor > known {
					f.steadySince, w.seenAtWork = time.Now(), w.seenAtWork || w.status.keys[w.status.latest] != nil
				}
			}
		}
	}
	return nil
}

// otherClusters names a few, if the view is starting and etcd has nothing of its own cluster.
func (f *follower) otherClusters(ctx context.Context) (names []string) {
	if f.reload != starting {
		return nil
	}
	if own, err := get(ctx, f.etcd, f.home(f.cluster), clientv3.WithPrefix(), clientv3.WithCountOnly()); err != nil || own.Count > 0 {
		return nil
	}
	all := prefixRange(f.root + "/v1/")
	for start := all.start; len(names) < 20; {
		page, err := get(ctx, f.etcd, start, clientv3.WithRange(all.end), clientv3.WithLimit(1), clientv3.WithKeysOnly())
		if err != nil || len(page.Kvs) == 0 {
			break
		}
		name, _, _ := strings.Cut(string(page.Kvs[0].Key)[len(all.start):], "/")
		names, start = append(names, name), max(prefixRange(f.home(name)).end, string(page.Kvs[0].Key)+"\x00")
	}
	if slices.Contains(names, f.cluster) {
		return nil
	}
	return slices.DeleteFunc(names, func(name string) bool { return !dnsName.MatchString(name) })
}
