package ksr

import (
	"sync"
	"time"
)

// applied tracks the time up to which an agent has applied its view.
type applied struct {
	mu sync.Mutex
	// The states that the agent must apply are numbered from 1.
	delivered, marked uint64
	// The last state that was delivered is current until currentUntil.
	currentUntil, appliedUntil time.Time
}

// A receipt says which state a batch led to.
type receipt struct {
	applied      *applied
	number       uint64
	currentUntil time.Time
}

// deliver records an update. One that changes nothing needs no work, so it advances the time of an agent that has
// applied everything else.
func (a *applied) deliver(hasChanges bool, currentUntil time.Time) receipt {
	a.mu.Lock()
	defer a.mu.Unlock()
	if hasChanges {
		a.delivered++
	}
	a.currentUntil = currentUntil
	a.catchUp()
	return receipt{a, a.delivered, currentUntil}
}

func (a *applied) catchUp() {
	if a.marked == a.delivered {
		a.appliedUntil = a.currentUntil
	}
}

func (a *applied) until() time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.appliedUntil
}

func (r receipt) markApplied() {
	// A test may have made the batch itself.
	if r.applied == nil {
		return
	}
	r.applied.mu.Lock()
	defer r.applied.mu.Unlock()
	if r.number > r.applied.marked {
		r.applied.marked = r.number
		r.applied.appliedUntil = r.currentUntil
		r.applied.catchUp()
	}
}
