package ksr

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const (
	// A replay costs etcd work for each revision and each watcher. Above this product, reading the keys again costs less.
	longestReplay = 100_000
	// All readers must read again at the same time, so each waits for a random part of a time that grows with its keys.
	spreadPerKey, longestSpread = 500 * time.Microsecond, 30 * time.Second
)

// checkHistory compares the mirror with the store at the mirror's revision. A backup that lacks a later put has another
// newest key, one that lacks a later delete has another count, and any other store has other markers.
func (a *attempt) checkHistory() (history, error) {
	if a.revision == 0 {
		return empty, nil
	}
	parts := a.sortedParts()
	newest, newestRevision := a.newest()
	asked := requests(slices.Concat(rangesOfParts(parts), []keyRange{oneKey(newest)}, a.markerRanges(a.access)))
	for i := range parts {
		asked[i].CountOnly, asked[i].Limit = true, 0
	}
	asked[len(parts)].KeysOnly = true
	answers, _, err := query(a.ctx, a.conn, asked, a.revision, a.confirm)
	if errors.Is(err, rpctypes.ErrCompacted) {
		return unknown, nil
	} else if errors.Is(err, rpctypes.ErrFutureRev) {
		return replaced, nil
	} else if err != nil {
		return unknown, err
	}
	found := markersOf(answers[len(parts):])
	isSame := found.agree(a.markers, a.writers) && (newestRevision == 0 || found[newest] != nil && found[newest].ModRevision == newestRevision)
	for i, p := range parts {
		isSame = isSame && answers[i].Count == int64(len(p.keys))
	}
	if !isSame {
		return replaced, nil
	}
	// Behind the proxy, nothing would say when a replay is over.
	if a.markers = found; (a.polled.revision-a.revision)*int64(len(parts)) > longestReplay || a.viaProxy {
		return gap, nil
	}
	return same, nil
}

// loadUnlessSame waits until the store can be trusted, and reads all keys at the revision of the last poll.
func (a *attempt) loadUnlessSame() error {
	if a.history == same {
		return nil
	}
	for mustSpread := a.history != empty; mustSpread || a.awaitedWriter() != nil; {
		if a.mailbox.report(a.reasonToWait()); a.awaitedWriter() != nil {
			if err := a.awaitWriters(); err != nil {
				return err
			}
		}
		if mustSpread = a.awaitedWriter() != nil; !mustSpread {
			sleep(a.ctx, a.upTo(min(spreadPerKey*time.Duration(a.keyCount()), longestSpread)))
		}
		if err := a.pollAndWait(); err != nil {
			return err
		}
	}
	a.mailbox.fullReads.Add(1)
	if err := a.read(a.sortedParts(), a.polled.revision); err != nil {
		return err
	}
	a.revision, a.markers = a.polled.revision, a.polled.markers
	return nil
}

// awaitedWriter returns a writer that has yet to vouch for the store, or nil.
func (a *attempt) awaitedWriter() (awaited *writer) {
	for i, w := range slices.Backward(a.writers) {
		isComplete, live, l := a.polled.markers.isComplete(w), a.polled.markers.live(w), a.liveness[i]
		switch {
		case a.history == empty && !isComplete:
			awaited = w
		case a.history != unknown && a.history != replaced:
		// A term lasts for one connection, so a writer that is still in the term that the view knows has the same store.
		case a.history == unknown && l.isProven() && !l.vouched.IsZero() && live.lease != 0 && live == a.markers.live(w):
			return nil
		case !l.isProven():
			awaited = w
		}
	}
	return awaited
}

// awaitWriters watches the markers until every writer has vouched for the store, or the next poll is due.
func (a *attempt) awaitWriters() error {
	isHurried, err := a.checkLeases()
	if err != nil {
		return err
	}
	s, err := openStream(a.ctx, a.conn, a.markerRanges(a.access), a.polled.revision)
	if err != nil {
		return err
	}
	defer s.close(nil)
	for a.awaitedWriter() != nil {
		reply, err := s.next(a.nextPoll(isHurried))
		if reply == nil {
			return err
		}
		for _, event := range reply.Events {
			a.polled.markers[string(event.Kv.Key)] = event.Kv
		}
		for i, w := range a.writers {
			a.liveness[i].observe(a.polled.markers, w)
		}
	}
	return nil
}

// checkLeases looks for renewals of the live marker's lease where no heartbeat can be read. It reports whether the view
// depends on them.
func (a *attempt) checkLeases() (depends bool, err error) {
	for i, w := range a.writers {
		live, known := a.polled.markers.live(w), a.markers.live(w)
		if beat, _ := a.polled.markers.heartbeat(w); a.history == empty || beat > 0 || live.lease == 0 && a.access == readsHeartbeat {
			continue
		}
		// A writer goes on renewing its lease in a restored store, before it has checked the keys there.
		if depends = true; live.lease == 0 || a.history == replaced && live.lease == known.lease && live.since <= known.since {
			continue
		}
		asked, reply := time.Now(), &pb.LeaseTimeToLiveResponse{}
		if err := a.conn.Invoke(a.ctx, timeToLiveMethod, &pb.LeaseTimeToLiveRequest{ID: live.lease}, reply); err != nil {
			return false, err
		}
		a.liveness[i].observeLease(asked, time.Duration(max(reply.TTL, 0))*time.Second)
	}
	return depends, nil
}

func (a *attempt) reasonToWait() *StaleError {
	if a.history == gap || a.history == unknown {
		return cmp.Or(a.polled.markers.staleness(a.writers), &StaleError{Err: ErrBehind})
	} else if others := a.otherClusters(); len(others) > 0 {
		return &StaleError{Err: fmt.Errorf("%w; it has %q", ErrUnknownCluster, others), Prefix: a.clusterPrefix(a.cluster)}
	}
	return cmp.Or(a.awaitedWriter(), a.writers[0]).stale(ErrIncomplete)
}
