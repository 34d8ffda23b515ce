package ksr

import (
	"math"
	"slices"

	"example.com/ksr/ksrv1"
)

const (
	// An address that changes more often than this forgets its oldest owners early.
	maxPeriods = 32
	// Kubernetes rounds its times down to this many milliseconds.
	timePrecision = 1000
)

// A period starts at its time, in Unix milliseconds, and lasts until the next.
type period struct {
	start  int64
	answer Answer
	owner  *ksrv1.Address
}

// An addressHistory says who has had one address in the last minutes. Snapshots share its periods, so a change copies them.
type addressHistory struct {
	periods []period
	// The view showed an earlier owner until the time released.
	released, changed int64
	// Some owner got the address at this time or later.
	lastArrival int64
}

func heldBy(owner *ksrv1.Address, from int64) period {
	if owner.Kind == ksrv1.Address_KIND_CONTESTED {
		return period{from, Contested, owner}
	}
	return period{from, Owned, owner}
}

func (p period) result() (*ksrv1.Address, Answer) {
	if p.answer != Owned {
		return nil, p.answer
	}
	return p.owner, Owned
}

// arrival returns the time in which an owner got its address, given that the view saw it there at the time seen.
func arrival(owner *ksrv1.Address, seen int64) span {
	if owner.Kind == ksrv1.Address_KIND_SERVICE || owner.Kind == ksrv1.Address_KIND_NODE {
		// Only a pod can have an address before Kubernetes shows it.
		return span{seen, seen}
	}
	since := min(sinceOf(owner), seen)
	if owner.SinceIsExact {
		return span{since, min(since+timePrecision, seen)}
	}
	return span{since, seen}
}

func sinceOf(owner *ksrv1.Address) int64 { return min(max(owner.SinceUnix, 0), math.MaxUint32) * 1000 }

func (h *addressHistory) add(p period) {
	h.lastArrival = max(h.lastArrival, min(sinceOf(p.owner), p.start))
	h.set(period{start: arrival(p.owner, p.start).start, answer: Unknown})
	h.set(p)
}

// release records that the owner lost the address at some time in the span.
func (h *addressHistory) release(changed span) {
	h.set(period{start: changed.start, answer: Unknown})
	h.set(period{start: changed.end, answer: Nobody})
	h.released, h.changed = changed.end, changed.end
}

// acquire records a new owner, and returns the time from which it is known to have had the address.
//
// A pod's status can show an address long after another pod has got it. So the new owner's time also ends the earlier
// owners' periods, and neither is named for the time in which both claim the address.
func (h *addressHistory) acquire(owner *ksrv1.Address, changed span) int64 {
	h.changed = changed.end
	if owner.SinceIsExact && sinceOf(owner) < h.lastArrival {
		// Another pod has had the address since this one got it, so this one's status is out of date.
		h.set(period{start: changed.end, answer: Unknown})
		return math.MaxInt64
	}
	from := max(arrival(owner, changed.end).end, h.released)
	h.add(heldBy(owner, from))
	return from
}

func (h addressHistory) at(millis int64) period {
	for _, p := range slices.Backward(h.periods) {
		if p.start <= millis {
			return p
		}
	}
	return period{answer: Nobody}
}

// set replaces all that is known from the period's start on.
func (h *addressHistory) set(p period) {
	h.periods = append(slices.DeleteFunc(slices.Clone(h.periods), func(other period) bool { return other.start >= p.start }), p)
	if len(h.periods) > maxPeriods {
		h.periods = slices.Replace(h.periods, 0, 2, period{answer: Unknown})
	}
}
