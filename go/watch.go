package ksr

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	probeEvery = 10 * time.Second
	// One probe in this many also advances the cursors of unchanged key ranges, so that they stay ahead of compaction.
	probesPerAdvance = 6
	// etcd catches up its watchers at this interval.
	askAgainAfter      = 100 * time.Millisecond
	longestBetweenAsks = 3 * time.Second
	// Behind the proxy, the events of one revision are assumed to arrive within quietPeriod of each other.
	quietPeriod = 10 * time.Millisecond
	lateAfter   = time.Second
	stuckAfter  = 10 * time.Second
)

// A session follows one watch stream. etcd does not order events across watchers, so the session collects events until
// all watchers are known to have reached the same revision.
type session struct {
	*follower
	*stream
	// probed is the store's revision at the start, or at the last probe.
	probed int64
	probes int

	// gatheringSince is zero while there is nothing to deliver. due is the time of the next attempt to deliver.
	gatheringSince, due, lastReceived time.Time
	hasProbed                         bool
	// hasCaughtUp and mustConfirm matter only behind the proxy.
	hasCaughtUp, mustConfirm bool
}

// follow watches all mirrors, and returns only with an error.
func (f *follower) follow(ctx context.Context) error {
	// The stream is opened before the store is verified, so the store cannot be replaced unnoticed in between.
	watchers, err := openStream(ctx, f.etcd, f.mirrors())
	if err != nil {
		return err
	}
	defer watchers.close(nil)
	s := &session{follower: f, stream: watchers, mustConfirm: true}
	if err := s.verify(); err != nil {
		return err
	}
	if s.gather(); s.viaProxy {
		s.due = time.Now().Add(askAgainAfter)
	}

	for nextProbe := time.Now().Add(probeEvery); ; {
		deadline, isGathering := nextProbe, !s.gatheringSince.IsZero()
		if isGathering && s.due.Before(deadline) {
			deadline = s.due
		}
		switch now := time.Now(); {
		case !now.Before(nextProbe):
			nextProbe, err = now.Add(probeEvery), s.probe()
		case !now.Before(deadline):
			err = s.tryToSettle()
		default:
			err = s.listen(deadline)
		}
		if err != nil {
			return err
		}
	}
}

func (s *session) verify() (err error) {
	var facts []fact
	for _, each := range s.mirrors() {
		facts = append(facts, each.countFact(each.cursor), each.sampleFact(each.cursor))
	}
	hold, revision, err := s.check(facts)
	if err == nil && !hold {
		return errReplaced
	}
	if s.probed = revision; s.checkpoint == nil && s.viaProxy {
		s.checkpoint = s.samples(func(each *mirror) int64 { return each.cursor })
	}
	return err
}

// check tests the facts. It first repeats the last probe, because later events may have come from another store.
func (s *session) check(facts []fact) (hold bool, revision int64, err error) {
	if hold, _, err = check(s.ctx, s.etcd, s.checkpoint); errors.Is(err, rpctypes.ErrCompacted) {
		s.checkpoint = nil
	} else if err != nil {
		return false, 0, err
	} else if !hold {
		return false, 0, errReplaced
	}
	hold, revision, err = check(s.ctx, s.etcd, facts)
	if err == nil && len(facts) > 0 && revision < s.revision() {
		err = errReplaced
	}
	return hold, revision, err
}

func (s *session) listen(deadline time.Time) error {
	n, err := s.next(deadline)
	if n == nil {
		return err
	}
	if n.mirror == nil {
		// The etcd member that serves the stream may be behind the member that answered the read.
		if n.reply.Header.Revision < s.probed {
			return nil
		}
		s.advance(n.reply.Header.Revision)
		s.trustTerms()
		return s.deliver()
	}
	complete := n.mirror.start + "complete"
	before := n.mirror.modRevision(complete)
	if err := n.mirror.apply(n.reply.Events); err != nil {
		return err
	}
	// An emptied key range may be a wipe whose marker events have not arrived yet, and a complete marker may arrive
	// before the puts that it covers. So the deletes must be confirmed first.
	if n.mirror.scope != nil && len(n.mirror.keys) == 0 || n.mirror.scope == nil && n.mirror.modRevision(complete) != before {
		s.mustConfirm = true
	}
	s.gather()
	return nil
}

func (s *session) gather() {
	now := time.Now()
	if s.lastReceived = now; s.gatheringSince.IsZero() {
		s.gatheringSince, s.due = now, now
	}
	if s.viaProxy && now.Sub(s.gatheringSince) < askAgainAfter && s.hasCaughtUp {
		s.due = now.Add(quietPeriod)
	}
}

func (s *session) tryToSettle() error {
	if time.Since(s.lastReceived) > stuckAfter {
		return errRestart
	}
	if time.Since(s.gatheringSince) > lateAfter && s.reported.stale == nil {
		s.reportStale(&StaleError{Err: ErrBehind})
	}
	// A slow etcd is probably busy, and frequent requests from thousands of readers would keep it busy.
	wait := min(max(time.Since(s.gatheringSince)/2, askAgainAfter), longestBetweenAsks)
	if s.due = time.Now().Add(wait); !s.viaProxy {
		s.requestProgress()
		return s.probeOnce()
	}
	if !s.hasCaughtUp {
		var err error
		if s.hasCaughtUp, err = s.reach(s.probed); !s.hasCaughtUp {
			s.due = time.Now().Add(max(wait, lateAfter))
			return restartIfCompacted(err)
		}
	}
	if confirmed, err := s.confirmDeletes(); !confirmed {
		return restartIfCompacted(err)
	}
	return s.deliver()
}

// probeOnce handles a progress request that has no answer. Either etcd has gone silent, or it is an idle etcd of a
// newer release, which sends no progress until the store has reached every watcher's start revision.
func (s *session) probeOnce() error {
	revision, timeout := s.revision(), lateAfter
	if s.latestStart > revision {
		timeout = 2 * askAgainAfter
	}
	if s.hasProbed || time.Since(s.lastReceived) < timeout {
		return nil
	}
	s.hasProbed = true
	reply, err := get(s.ctx, s.etcd, s.scopes[0].keys.start, clientv3.WithCountOnly())
	if err != nil || reply.Header.Revision != revision {
		return err
	}
	if hold, err := s.reach(revision); !hold {
		return restartIfCompacted(err)
	}
	return s.deliver()
}

func (s *session) deliver() error {
	s.gatheringSince, s.hasProbed, s.mustConfirm = time.Time{}, false, false
	return restartIfCompacted(s.settle(s.ctx, s.stream))
}

// reach advances every cursor to the revision, unless a change is still on its way. It reports whether it did.
func (s *session) reach(revision int64) (bool, error) {
	var facts []fact
	for _, each := range s.mirrors() {
		facts = append(facts, each.quietFacts(revision)...)
	}
	hold, _, err := s.check(facts)
	if hold = hold && err == nil; hold {
		s.advance(revision)
	}
	return hold, err
}

func (s *session) confirmDeletes() (bool, error) {
	var facts []fact
	revision := s.revision()
	for _, each := range s.objects {
		if s.mustConfirm && len(each.changed) > 0 && s.trustsDeletes(each) {
			for key := range each.changed {
				if each.keys[key] == nil {
					facts = append(facts, each.keyFact(key, revision))
				}
			}
		}
	}
	if len(facts) == 0 {
		return true, nil
	}
	for _, each := range s.markers() {
		facts = append(facts, each.sampleFact(revision))
	}
	hold, _, err := s.check(facts)
	return hold && err == nil, err
}

// probe detects a store that has gone silent or was replaced, and keeps an idle reader's cursors ahead of compaction.
func (s *session) probe() error {
	if !s.viaProxy {
		if s.gatheringSince.IsZero() {
			s.gather()
		}
		return nil
	}
	// The events up to the last probe's revision have had plenty of time to arrive.
	facts := s.samples(func(each *mirror) int64 { return max(each.cursor, s.probed) })
	hold, revision, err := s.check(facts)
	if errors.Is(err, rpctypes.ErrCompacted) {
		hold, revision, err = s.check(s.samples(func(*mirror) int64 { return 0 }))
		facts = s.samples(func(*mirror) int64 { return revision })
	} else if s.probes++; hold && err == nil && s.probes%probesPerAdvance == 0 {
		hold, err = s.reach(s.probed)
	}
	if err != nil {
		return restartIfCompacted(err)
	} else if !hold {
		return errRestart
	}
	s.checkpoint, s.probed = facts, revision
	s.trustTerms()
	return nil
}

// samples returns the facts for a probe. It skips the linked key ranges, which are numerous and share their markers
// with the range that names them.
func (s *session) samples(revision func(*mirror) int64) (facts []fact) {
	for _, each := range slices.DeleteFunc(s.mirrors(), (*mirror).isLinked) {
		facts = append(facts, each.sampleFact(revision(each)))
	}
	return facts
}

// restartIfCompacted turns a compaction error into a restart of the watchers. Use it for a question about a revision
// other than the cursors, because etcd may still have the cursors' revisions.
func restartIfCompacted(err error) error {
	if errors.Is(err, rpctypes.ErrCompacted) {
		return errRestart
	}
	return err
}
