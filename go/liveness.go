package ksr

import "time"

const (
	// A live writer sends at least two heartbeats in this time.
	recent = 5 * time.Second
	// etcd rounds the time that a lease has left to whole seconds.
	leasePrecision = 1500 * time.Millisecond
)

// A liveness counts the signs of life that one writer gives on one connection.
type liveness struct {
	// signsOfLife counts the heartbeats, or the renewals of the lease, that came after the first read.
	signsOfLife        int
	revision           int64
	vouched, leaseEnds time.Time
	// term is the last one that came with a heartbeat.
	term term
}

// newLiveness starts with the heartbeat that was read at a revision. That may come from a backup, so it counts for
// nothing, but one whose time agrees with the reader's clock spares the wait for the next one.
func newLiveness(revision int64, until time.Time) *liveness {
	if time.Since(until).Abs() < recent {
		return &liveness{revision: revision, vouched: time.Now()}
	}
	return &liveness{revision: revision}
}

func (l *liveness) observe(m markers, w *writer) {
	revision, until := m.heartbeat(w)
	if revision > 0 {
		l.term = m.live(w)
	}
	if revision <= l.revision {
		return
	}
	if l.revision, l.vouched = revision, time.Now(); until.IsZero() {
		l.vouched = until
	}
	// A writer that follows only a part of the cluster cannot say that all the missing keys were deleted.
	if !until.IsZero() || !m.isComplete(w) {
		l.signsOfLife++
	}
}

// observeLease counts a renewal if the writer's lease, which had this much left after asked, now ends later than before.
func (l *liveness) observeLease(asked time.Time, left time.Duration) {
	if l.leaseEnds.IsZero() {
		l.leaseEnds = time.Now().Add(left)
	} else if asked.Add(left).Sub(l.leaseEnds) > leasePrecision {
		l.signsOfLife++
		l.leaseEnds = time.Now().Add(left)
	}
}

// The second of two heartbeats vouches for all changes before the first, and so for all that the view has seen.
func (l *liveness) isProven() bool { return l.signsOfLife >= 2 }

// isSilent reports whether the writer's heartbeats have stopped. If its term has had none, live alone speaks for it.
func (l *liveness) isSilent(m markers, w *writer) bool {
	revision, _ := m.heartbeat(w)
	return (revision > 0 || l.term.lease != 0 && l.term == m.live(w)) && time.Since(l.vouched) > recent
}
