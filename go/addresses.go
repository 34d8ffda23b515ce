package ksr

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/internal/cow"
	"example.com/ksr/internal/kinds"
	"example.com/ksr/ksrv1"
)

// An Answer says what is known about who had an address.
type Answer int

const (
	// Unknown means that the view cannot know.
	Unknown Answer = iota
	// Nobody means that no pod, service or node had the address.
	Nobody
	// Contested means that several objects showed the address, and nothing decided between them. A value that cannot be
	// decoded gives this too.
	Contested
	// Owned means that one object had the address. Only this answer comes with an owner.
	Owned
)

func (a Answer) String() string { return [...]string{"unknown", "nobody", "contested", "owned"}[a] }

// Times here are in Unix milliseconds.
const (
	addressRetention = 120_000
	// A change takes about this long to reach even a current view, so a shorter gap hides nothing more.
	shortestGap = 1000
)

// Addresses holds the owner of every address in the cluster, and those of the last two minutes. See [ForAddresses].
type Addresses struct {
	prefix string
	epoch  cow.Epoch
	// Each period starts at the time from which its owner is known to have had the address.
	owners byAddress[period]
	// Only an address that has changed hands lately has a history.
	histories byAddress[addressHistory]
	// These are the changes to the histories, with the oldest first.
	expiries []expiry
	// The view may have missed owners in these times.
	gaps []span
	// Nothing is remembered from before the horizon.
	horizon int64
	// A view that is not current knows nothing from blindSince on.
	isCurrent  bool
	blindSince int64
}

type expiry struct {
	time int64
	addr netip.Addr
}

// Lookup returns who had the address at a time, which is normally when a flow was seen. It never allocates.
func (a *Addresses) Lookup(addr netip.Addr, at time.Time) (*ksrv1.Address, Answer) {
	addr = addr.Unmap()
	millis := at.UnixMilli()
	if !addr.IsValid() || !a.isCurrent && millis >= a.blindSince {
		return nil, Unknown
	}
	current := a.owners.get(addr)
	if current.owner != nil && millis >= current.start {
		return current.result()
	} else if millis < a.horizon {
		return nil, Unknown
	}
	found := period{answer: Nobody}
	if past := a.histories.get(addr); past.periods != nil {
		found = past.at(millis)
	} else if current.owner != nil && millis >= arrival(current.owner, current.start).start {
		return nil, Unknown
	}
	if found.answer == Nobody && slices.ContainsFunc(a.gaps, func(gap span) bool { return gap.start <= millis && millis < gap.end }) {
		return nil, Unknown
	}
	return found.result()
}

// Get returns who has the address in this state, even if the state is stale. The answer is never [Unknown].
func (a *Addresses) Get(addr netip.Addr) (*ksrv1.Address, Answer) {
	if current := a.owners.get(addr.Unmap()); current.owner != nil {
		return current.result()
	}
	return nil, Nobody
}

func (a *Addresses) snapshot() anyTable {
	frozen := *a
	frozen.gaps, frozen.expiries = slices.Clone(a.gaps), nil
	a.epoch++
	return &frozen
}

func (a *Addresses) apply(edits []edit, batch *Batch) {
	if batch.span == (span{}) {
		return
	}
	a.isCurrent, a.blindSince = batch.Stale == nil, batch.span.start
	a.forgetBefore(batch.span.end - addressRetention)
	isGap := a.noteSpan(batch.span)
	for _, e := range edits {
		text, isOwn := strings.CutPrefix(e.key, a.prefix)
		if !isOwn {
			continue
		}
		addr, err := netip.ParseAddr(text)
		var owner *ksrv1.Address
		if !e.deleted {
			if owner, err = decodeOwner(e.value, err); err != nil {
				batch.Undecodable = append(batch.Undecodable, &DecodeError{e.key, err})
				// The previous owner may have lost the address, so it is not kept.
				owner = &ksrv1.Address{Kind: ksrv1.Address_KIND_CONTESTED}
			}
		}
		if addr.IsValid() && a.set(addr.Unmap(), owner, batch.span) {
			batch.Addresses = append(batch.Addresses, addr)
		}
	}
	// An agent takes a new snapshot only after a batch, and a gap changes the answers.
	if batch.Addresses != nil || isGap && a.isCurrent {
		batch.changes = append(batch.changes, batch.Addresses)
	}
}

func decodeOwner(value []byte, keyErr error) (*ksrv1.Address, error) {
	owner := &ksrv1.Address{}
	if err := errors.Join(keyErr, kinds.Decode(value, owner)); err != nil {
		return nil, err
	} else if owner.Name == "" && owner.Kind != ksrv1.Address_KIND_CONTESTED {
		// Arbitrary bytes often parse as an empty message.
		return nil, errors.New("it names no object")
	}
	// No answer has these, so a change to them is no change.
	owner.Claimants = nil
	return owner, nil
}

// set reports whether that changes anything. A nil owner removes the address.
func (a *Addresses) set(addr netip.Addr, owner *ksrv1.Address, changed span) bool {
	old, past := a.owners.get(addr), a.histories.get(addr)
	from := old.start
	switch {
	case proto.Equal(old.owner, owner):
		return false
	case old.owner != nil && owner != nil && continues(owner, old.owner):
	case old.owner == nil && past.periods == nil:
		// A first state has thousands of these, and Lookup needs no history for them.
		from = arrival(owner, changed.end).end
	default:
		if past.periods == nil {
			past.add(old)
		}
		if old.owner != nil {
			past.release(changed)
		}
		if owner != nil {
			from = past.acquire(owner, changed)
		}
		a.histories.set(a.epoch, addr, past)
		a.expiries = append(a.expiries, expiry{changed.end, addr})
	}
	if owner == nil {
		a.owners.delete(a.epoch, addr)
	} else {
		a.owners.set(a.epoch, addr, heldBy(owner, from))
	}
	return true
}

// continues reports whether both are the same object, which has had the address without a break.
func continues(later, earlier *ksrv1.Address) bool {
	return later.Kind == earlier.Kind && later.SinceUnix == earlier.SinceUnix && later.Name == earlier.Name && later.Uid == earlier.Uid
}

// noteSpan reports whether the span is a gap.
func (a *Addresses) noteSpan(changed span) bool {
	if changed.end-changed.start < shortestGap {
		return false
	} else if last := len(a.gaps) - 1; last >= 0 && changed.start <= a.gaps[last].end {
		a.gaps[last] = span{min(a.gaps[last].start, changed.start), changed.end}
	} else {
		a.gaps = append(a.gaps, changed)
	}
	return true
}

func (a *Addresses) forgetBefore(horizon int64) {
	a.horizon = max(a.horizon, horizon)
	a.gaps = slices.DeleteFunc(a.gaps, func(gap span) bool { return gap.end < horizon })
	for len(a.expiries) > 0 && a.expiries[0].time < horizon {
		if addr := a.expiries[0].addr; a.histories.get(addr).changed < horizon {
			a.histories.delete(a.epoch, addr)
		}
		a.expiries = a.expiries[1:]
	}
}
