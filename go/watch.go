package ksr

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

const (
	// etcd catches up its watchers at the shorter interval, and ignores progress requests until they have caught up.
	shortestWait, longestWait = 100 * time.Millisecond, 3 * time.Second
	// Behind the proxy, the events of one revision are assumed to arrive within quietPeriod of each other.
	quietPeriod = 10 * time.Millisecond
)

// etcd does not order events across watchers, so changes are pending until all watchers have reached the same revision.
type pending struct {
	// The changes to each key are in order. The slice is nil unless a state is due.
	changes []change
	// revision is the highest revision of the changes.
	revision int64
	// At due, the follower asks for progress, or, behind the proxy, takes the changes for complete.
	since, due time.Time
}

// A change to a marker has no part.
type change struct {
	part *part
	kv   *mvccpb.KeyValue
}

func (p *pending) begin() {
	if p.changes == nil {
		*p = pending{[]change{}, 0, time.Now(), time.Now()}
	}
}

// watch delivers the mirror's state and each later one.
func (a *attempt) watch() error {
	// The heartbeats are polled instead, so that an idle cluster does not wake every reader for each of them.
	watched := func() []keyRange {
		return slices.Concat(a.markerRanges(min(a.access, readsBehind)), rangesOfParts(a.sortedParts()))
	}
	// A state that is still current stays so while the new stream catches up, until the mailbox's deadline.
	if a.revision >= a.polled.revision || !a.mailbox.isCurrent() {
		if _, err := a.deliver(); err != nil {
			return err
		}
	}
	s, err := openStream(a.ctx, a.conn, watched(), a.revision)
	if err != nil {
		return err
	}
	defer s.close(nil)
	a.mailbox.noteWatch(a.polled.sent)
	a.spreadFirstPoll()
	var later []change
	for a.viaProxy = s.viaProxy; ; {
		changes, reached, err := a.gather(s, later)
		// A stream keeps the token that it was opened with, so an expired token needs a new stream.
		if isTokenError(err) {
			return errRestart
		} else if err != nil {
			return err
		}
		// If one large change follows another at once, no progress reply may ever fall between them.
		later = nil
		if end := a.revisionBeforeUnfinishedChange(changes); end > a.revision && !a.viaProxy {
			slices.SortStableFunc(changes, byRevision)
			split := slices.IndexFunc(changes, func(each change) bool { return each.kv.ModRevision > end })
			changes, later, reached = changes[:split], changes[split:], end
		}
		if err := a.advance(changes, reached); err != nil {
			return err
		}
		if linksChanged, err := a.deliver(); err != nil {
			return err
		} else if linksChanged {
			later = slices.DeleteFunc(later, func(each change) bool { return each.part != nil && a.parts[each.part.start] != each.part })
			s.amend(watched(), a.revision)
		}
	}
}

func byRevision(a, b change) int { return cmp.Compare(a.kv.ModRevision, b.kv.ModRevision) }

// revisionBeforeUnfinishedChange returns 0 unless the changes end in the middle of a change. It then returns the last
// revision among them that may be shown.
func (a *attempt) revisionBeforeUnfinishedChange(changes []change) (last int64) {
	changedMarkers := slices.DeleteFunc(slices.Clone(changes), func(each change) bool { return each.part != nil })
	slices.SortStableFunc(changedMarkers, byRevision)
	markers := maps.Clone(a.markers)
	for i, each := range changedMarkers {
		if (i == 0 || byRevision(changedMarkers[i-1], each) < 0) && markers.areConsistent(a.writers) {
			last = each.kv.ModRevision - 1
		}
		markers[string(each.kv.Key)] = each.kv
	}
	if markers.areConsistent(a.writers) {
		return 0
	}
	return last
}

// gather returns the earlier changes, and all others up to a revision that all watchers have reached. It polls the
// member meanwhile.
func (a *attempt) gather(s *stream, earlier []change) ([]change, int64, error) {
	var p pending
	if len(earlier) > 0 {
		p.begin()
		p.changes = earlier
		a.mailbox.expectState()
	} else if !a.viaProxy && a.revision < a.polled.revision {
		p.begin()
	}
	for {
		now, wake := time.Now(), a.nextPoll(a.nextVerdict.silent != nil && a.markers.staleness(a.writers) == nil)
		isDue := p.changes != nil && !now.Before(p.due)
		switch {
		case !now.Before(wake):
			if err := a.pollAndCompare(); err != nil {
				return nil, 0, err
			}
			p.begin()
			continue
		// An idle etcd answers no progress request while the watchers start in its future.
		case isDue && (a.viaProxy || len(p.changes) == 0 && a.revision >= a.polled.revision):
			return p.changes, p.revision, nil
		case isDue:
			s.requestProgress()
			// A slow etcd is probably busy, and frequent requests from thousands of readers would keep it busy.
			p.due = now.Add(min(max(now.Sub(p.since), s.shortestWait), longestWait))
		}
		if p.changes != nil && p.due.Before(wake) {
			wake = p.due
		}
		reply, err := s.next(wake)
		if err != nil || reply != nil && len(reply.Events) == 0 {
			return p.changes, reply.GetHeader().GetRevision(), err
		} else if reply == nil {
			continue
		}
		if p.begin(); len(p.changes) == 0 {
			a.mailbox.expectState()
		}
		for _, event := range reply.Events {
			p.changes = append(p.changes, change{a.parts[s.ranges[reply.WatchId].start], event.Kv})
			p.revision = max(p.revision, event.Kv.ModRevision)
		}
		if a.viaProxy {
			p.due = p.since.Add(min(time.Since(p.since)+quietPeriod, shortestWait))
		}
	}
}

// advance brings the mirror to a revision, unless the store turns out to be another.
func (a *attempt) advance(changes []change, revision int64) error {
	later := maps.Clone(a.markers)
	for _, each := range changes {
		if each.part == nil {
			later[string(each.kv.Key)] = each.kv
		}
	}
	if !maps.Equal(later, a.markers) {
		a.spreadHurriedPoll()
	}
	if a.viaProxy && !later.agree(a.markers, a.writers) {
		return errRestart
	}
	for _, each := range changes {
		if each.part != nil {
			a.apply(each.part, each.kv)
		}
	}
	a.markers, a.revision = later, max(a.revision, revision)
	// The proxy may not have passed on yet that the markers were deleted too, or that the store was replaced.
	if a.viaProxy && (a.linksChanged || a.hasEmptiedPart()) {
		return a.pollAndCompare()
	}
	return nil
}

// A stream through the proxy outlives its store, so there each new term and each repair ends the attempt.
func (a *attempt) pollAndCompare() error {
	err := a.poll()
	if err == nil && a.viaProxy && (a.polled.revision < a.revision || !a.polled.markers.agree(a.markers, a.writers)) {
		return errRestart
	}
	return err
}
