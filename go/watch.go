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
	// One probe in this many also moves the cursors of quiet spans, so that they stay within etcd's history.
	probesPerAdvance = 6
	// etcd catches its watchers up this often.
	askAgainAfter      = 100 * time.Millisecond
	longestBetweenAsks = 3 * time.Second
	// Behind the proxy, the changes of one revision are taken to come within a lull of each other.
	lull       = 10 * time.Millisecond
	lateAfter  = time.Second
	stuckAfter = 10 * time.Second
)

// A session is one stream of watchers. They keep no order among themselves, so their events are gathered until
// all are known to be at one revision.
type session struct {
	*follower
	*stream
	// probed is the store's revision at the start, or at the last probe.
	probed int64
	probes int

	// gatheringSince is zero while there is nothing to pass on. due is when to try.
	gatheringSince, due, lastHeard time.Time
	hasProbed                      bool
	// These two matter only behind the proxy.
	hasCaughtUp, mustConfirm bool
}

// follow ends only with an error.
func (f *follower) follow(ctx context.Context) error {
	// The stream comes first, so that it cannot lead to another store than the one that is tested.
	watchers, err := openStream(ctx, f.etcd, f.spans())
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
	for _, each := range s.spans() {
		facts = append(facts, each.countFact(each.cursor), each.sampleFact(each.cursor))
	}
	hold, revision, err := s.check(facts)
	if err == nil && !hold {
		return errReplaced
	}
	if s.probed = revision; s.checkpoint == nil && s.viaProxy {
		s.checkpoint = s.samples(func(each *span) int64 { return each.cursor })
	}
	return err
}

// check first repeats the last probe, because later events may have come from another store.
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
	if n.span == nil {
		// The stream's member may be behind the one that was read.
		if n.reply.Header.Revision < s.probed {
			return nil
		}
		s.advance(n.reply.Header.Revision)
		s.trustTerms()
		return s.pass()
	}
	complete := n.span.start + "complete"
	before := n.span.modRevision(complete)
	if err := n.span.apply(n.reply.Events); err != nil {
		return err
	}
	// In these cases, a marker that has yet to come may say that the deletes mean nothing.
	if n.span.scope != nil && len(n.span.keys) == 0 || n.span.scope == nil && n.span.modRevision(complete) != before {
		s.mustConfirm = true
	}
	s.gather()
	return nil
}

func (s *session) gather() {
	now := time.Now()
	if s.lastHeard = now; s.gatheringSince.IsZero() {
		s.gatheringSince, s.due = now, now
	}
	if s.viaProxy && now.Sub(s.gatheringSince) < askAgainAfter && s.hasCaughtUp {
		s.due = now.Add(lull)
	}
}

func (s *session) tryToSettle() error {
	if time.Since(s.lastHeard) > stuckAfter {
		return errRestart
	}
	if time.Since(s.gatheringSince) > lateAfter && s.told.stale == nil {
		s.tellDoubt(&StaleError{Err: ErrBehind})
	}
	// An etcd that is slow to answer is busy, and thousands that keep asking would keep it so.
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
	return s.pass()
}

// probeOnce is for a request for progress that has no answer. etcd may be silent. Or it is idle, and of a later
// release, which gives no progress until it has reached every watcher's start.
func (s *session) probeOnce() error {
	revision, patience := s.revision(), lateAfter
	if s.latestStart > revision {
		patience = 2 * askAgainAfter
	}
	if s.hasProbed || time.Since(s.lastHeard) < patience {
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
	return s.pass()
}

func (s *session) pass() error {
	s.gatheringSince, s.hasProbed, s.mustConfirm = time.Time{}, false, false
	return restartIfCompacted(s.settle(s.ctx, s.stream))
}

// reach moves every cursor to the revision, unless a change is still on its way.
func (s *session) reach(revision int64) (bool, error) {
	var facts []fact
	for _, each := range s.spans() {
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
		if s.mustConfirm && len(each.changed) > 0 && s.vouchesFor(each) {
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

// probe finds a store that has gone silent or was replaced, and keeps a quiet reader's place within the history.
func (s *session) probe() error {
	if !s.viaProxy {
		if s.gatheringSince.IsZero() {
			s.gather()
		}
		return nil
	}
	// What had happened by the last probe has long arrived.
	facts := s.samples(func(each *span) int64 { return max(each.cursor, s.probed) })
	hold, revision, err := s.check(facts)
	if errors.Is(err, rpctypes.ErrCompacted) {
		hold, revision, err = s.check(s.samples(func(*span) int64 { return 0 }))
		facts = s.samples(func(*span) int64 { return revision })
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

// samples leaves out linked spans, which are many, and share their markers with the span that names them.
func (s *session) samples(revision func(*span) int64) (facts []fact) {
	for _, each := range slices.DeleteFunc(s.spans(), (*span).isLinked) {
		facts = append(facts, each.sampleFact(revision(each)))
	}
	return facts
}

// restartIfCompacted is for a question about another revision than the cursors', which may still be there.
func restartIfCompacted(err error) error {
	if errors.Is(err, rpctypes.ErrCompacted) {
		return errRestart
	}
	return err
}
