package ksr

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const (
	pollEvery, pollJitter = 15 * time.Second, 3 * time.Second
	// Polls start when the clock shows a multiple of this, because etcd answers a batch of them at half the cost.
	// A larger batch would delay the changes that wait behind it.
	slot = 100 * time.Millisecond
	// Polls come this often while only a sign of life is missing.
	hurriedPollEvery = 3 * time.Second
	// Thousands of readers that recover at once would keep ksr's own requests waiting until it lost its lease. So each
	// waits for up to this many times the delay that load has added to its poll.
	crowdFactor, longestCrowdWait = 4, 10 * time.Second
	// A poll confirms a state for this long after it was sent.
	confirmsFor = 20 * time.Second
)

// A history says how the member's history relates to the mirror.
type history int

const (
	empty    history = iota // The view has no state yet.
	same                    // The member has every change since the mirror's revision.
	gap                     // The store is the same, but the keys must be read again.
	unknown                 // The mirror's revision is compacted, so the store may have been replaced.
	replaced                // The store was wiped or restored, or it is another replica's.
)

// An attempt follows the keys on one connection to one member.
type attempt struct {
	*follower
	ctx     context.Context
	conn    connection
	history history
	access  access
	// polled is the last linearizable read of the markers.
	polled struct {
		sent time.Time
		// The poll took this much longer than the fastest one. That part is load, and not distance.
		queued time.Duration
		// The next poll is due at the first of these times. A hurried one is due at the earlier of the two.
		next, hurried time.Time
		revision      int64
		markers       markers
	}
	// These say when the last read was sent that the member has answered, and the last that it has answered promptly.
	confirmed, lastPrompt atomic.Pointer[time.Time]
	// liveness has an entry for each writer.
	liveness []*liveness
	// nextVerdict takes effect when the mirror has reached the last poll.
	verdict, nextVerdict verdict
}

// A verdict is what a poll says about each state at its revision or later.
type verdict struct {
	expires, currentUntil time.Time
	silent                *writer
}

// errRestart ends an attempt without reporting a disconnect.
var errRestart = errors.New("the watchers must be started again")

func (a *attempt) run() error {
	if err := a.pollAndWait(); err != nil {
		return err
	} else if a.history, err = a.checkHistory(); err != nil {
		return err
	} else if err := a.loadUnlessSame(); err != nil {
		return err
	} else if err := a.checkNodeNames(); err != nil {
		return err
	}
	return a.watch()
}

func (a *attempt) poll() error {
	sent := time.Now()
	answers, revision, err := query(a.ctx, a.conn, requests(a.markerRanges(a.access)), 0, a.confirm)
	if errors.Is(err, rpctypes.ErrPermissionDenied) && a.access > readsStatus {
		a.access--
		return a.poll()
	} else if err != nil {
		return err
	} else if revision < a.polled.revision {
		// Behind the proxy, the store can be replaced during an attempt.
		return rpctypes.ErrFutureRev
	}
	took := time.Since(sent)
	a.fastestPoll = min(took, cmp.Or(a.fastestPoll, time.Hour))
	a.polled.sent, a.polled.queued = sent, took-a.fastestPoll
	a.polled.revision, a.polled.markers = revision, markersOf(answers)
	// On a slow member, the watch must get some time between the polls.
	a.polled.next = sent.Add(max(pollEvery+a.upTo(pollJitter), took+time.Second))
	a.polled.hurried = sent.Add(max(hurriedPollEvery, took+time.Second) + a.crowdWait())
	a.nextVerdict = verdict{expires: sent.Add(confirmsFor)}
	for i, w := range a.writers {
		_, until := a.polled.markers.heartbeat(w)
		if i == len(a.liveness) {
			a.liveness = append(a.liveness, newLiveness(revision, until))
		}
		if a.liveness[i].observe(a.polled.markers, w); a.liveness[i].isSilent(a.polled.markers, w) {
			a.nextVerdict.silent = w
		}
		if i == 0 || until.Before(a.nextVerdict.currentUntil) {
			a.nextVerdict.currentUntil = until
		}
	}
	return nil
}

func (a *attempt) pollAndWait() error {
	err := a.poll()
	if err == nil {
		sleep(a.ctx, a.crowdWait())
	}
	return err
}

// crowdWait returns a random wait in proportion to the load that the last poll met.
func (a *attempt) crowdWait() time.Duration {
	return a.upTo(min(a.polled.queued*crowdFactor, longestCrowdWait))
}

func (a *attempt) upTo(longest time.Duration) time.Duration {
	return time.Duration(a.random.Float64() * float64(longest))
}

// Readers that connected together would otherwise poll together for minutes, and each such burst would delay the changes.
func (a *attempt) spreadFirstPoll() {
	a.polled.next = a.polled.next.Add(-a.upTo(max(time.Until(a.polled.next), 0) / 2))
}

// A change to a marker reaches all readers at once, so their hurried polls must not follow it at once.
func (a *attempt) spreadHurriedPoll() {
	if earliest := time.Now().Add(a.upTo(hurriedPollEvery)); earliest.After(a.polled.hurried) {
		a.polled.hurried = earliest
	}
}

func (a *attempt) nextPoll(isHurried bool) time.Time {
	due := a.polled.next
	if isHurried && a.polled.hurried.Before(due) {
		due = a.polled.hurried
	}
	return due.Add(-time.Duration(due.UnixNano()) % slot)
}

// read adds the parts' keys at a revision to the mirror, in place of those that it had.
func (a *attempt) read(parts []*part, revision int64) error {
	answers, _, err := query(a.ctx, a.conn, requests(rangesOfParts(parts)), revision, a.confirm)
	for i, answer := range answers {
		a.replace(parts[i], answer.Kvs)
	}
	return err
}

// deliver posts the mirror's state, with the key ranges that it names. It reports whether those may have changed.
// In the middle of a change, the view keeps its last state.
func (a *attempt) deliver() (linksChanged bool, err error) {
	if !a.markers.areConsistent(a.writers) {
		if stale := a.markers.staleness(a.writers); stale == nil && a.mailbox.isCurrent() {
			a.mailbox.expectState()
		} else {
			a.mailbox.report(cmp.Or(stale, &StaleError{Err: ErrBehind}))
		}
		return false, nil
	}
	a.releaseDeletes()
	for linksChanged = a.linksChanged; a.linksChanged; {
		if missing, wanted := a.links(); len(missing) == 0 {
			a.keepOnly(wanted)
		} else if err := a.read(missing, a.revision); err != nil {
			return false, err
		}
	}
	if a.revision >= a.polled.revision || a.viaProxy {
		a.verdict = a.nextVerdict
	}
	u := update{a.takeEdits(), a.revision, a.markers.staleness(a.writers), a.verdict.currentUntil, span{}}
	switch {
	case u.stale != nil && u.stale.Err == ErrIncomplete:
		// While deletes are held back, the state lacks them.
		u.currentUntil = time.Time{}
	case u.stale == nil && !time.Now().Before(a.verdict.expires):
		u.stale = &StaleError{Err: ErrBehind}
	case u.stale == nil && a.verdict.silent != nil:
		u.stale = a.verdict.silent.stale(ErrNoReflector)
	}
	if a.saver != nil {
		a.saver.record(u, a.mirror)
	}
	a.mailbox.post(u, a.verdict.expires)
	return linksChanged, nil
}

func requests(ranges []keyRange) (all []*pb.RangeRequest) {
	for _, each := range ranges {
		all = append(all, each.request())
	}
	return all
}
