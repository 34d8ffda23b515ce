package ksr

import (
	"fmt"
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"example.com/ksr/ksrv1"
)

// The Rust tests write this file, so scripts/test must have run.
const randomAddresses = "../../../.tools/address-cases.json"

type addressStep struct {
	Span        [2]int64
	Stale       bool
	Write       writes
	Changed     []string
	Undecodable int
	Lookups     [][3]any
}

func describeOwner(owner *ksrv1.Address, answer Answer) string {
	if answer == Owned {
		return owner.Name
	}
	return answer.String()
}

func TestAddresses(t *testing.T) {
	for _, c := range append(cases[addressStep](t, "addresses.json"), cases[addressStep](t, randomAddresses)...) {
		v := must(newView(t.Context(), []Option{ForAddresses(), quiet}))
		var checks []func()
		for number, step := range c.Steps {
			what := fmt.Sprintf("%s, step %d", c.Name, number)
			u := update{edits: step.Write.edits(), revision: 1, span: span{step.Span[0], step.Span[1]}}
			if step.Stale {
				u.stale = &StaleError{Err: ErrBehind}
			}
			if batch := v.apply(u); step.Changed != nil {
				var changed []string
				for _, addr := range batch.Addresses {
					changed = append(changed, addr.String())
				}
				expectSame(t, what, changed, step.Changed)
				if len(batch.Undecodable) != step.Undecodable {
					t.Errorf("%s: %v are undecodable", what, batch.Undecodable)
				}
			}
			// Each snapshot is asked after all later steps.
			addresses := v.Snapshot().Addresses()
			checks = append(checks, func() {
				for _, lookup := range step.Lookups {
					addr, at := netip.MustParseAddr(lookup[0].(string)), time.UnixMilli(int64(lookup[1].(float64)))
					if got := describeOwner(addresses.Lookup(addr, at)); got != lookup[2] {
						t.Errorf("%s: %v gives %s", what, lookup, got)
					}
				}
			})
		}
		for _, check := range checks {
			check()
		}
	}
}

func TestChangesAreDatedFromBeforeAStalePeriodThatTheCallerNeverSaw(t *testing.T) {
	v := must(newView(t.Context(), []Option{ForAddresses(), quiet}))
	addr, now := netip.MustParseAddr("10.1.0.1"), time.Now()
	owned := func(name string) []edit {
		return writes{"addresses/10.1.0.1": fmt.Appendf(nil, `{"kind": "KIND_POD", "name": %q, "sinceUnix": %d}`, name, now.Unix()+5)}.edits()
	}
	v.mailbox.post(update{edits: owned("first"), revision: 1, currentUntil: now.Add(-10 * time.Second)}, now.Add(time.Hour))
	v.apply(v.mailbox.take())
	v.mailbox.report(&StaleError{Err: ErrDisconnected})
	v.mailbox.post(update{edits: owned("second"), revision: 2, currentUntil: now}, now.Add(time.Hour))
	if batch := v.apply(v.mailbox.take()); batch.span.start != now.Add(-10*time.Second).UnixMilli() {
		t.Errorf("the changes are dated %v", batch.span)
	}
	if got := describeOwner(v.Addresses().Lookup(addr, time.Now())); got != "second" {
		t.Errorf("the owner is %s", got)
	}
	if allocations := testing.AllocsPerRun(10, func() { v.Addresses().Lookup(addr, now.Add(-time.Second)) }); allocations > 0 {
		t.Errorf("a lookup allocates %v times", allocations)
	}
}

func TestOnlyTheFirstChangesAfterASlowReadAreDatedFromBeforeIt(t *testing.T) {
	for took, isSlow := range map[time.Duration]bool{-time.Hour: false, 8 * time.Second: true} {
		m, now := newMailbox(t.Context(), slog.New(slog.DiscardHandler)), time.Now()
		isDatedEarlier := func() bool {
			m.post(update{edits: []edit{{key: "a"}}, revision: 1, currentUntil: now.Add(-10 * time.Second)}, now.Add(time.Hour))
			return m.take().span.start < now.UnixMilli()
		}
		isDatedEarlier()
		m.noteWatch(now.Add(-took))
		if first, second := isDatedEarlier(), isDatedEarlier(); first != isSlow || second {
			t.Errorf("after a read of %v, two changes are dated earlier: %v and %v", took, first, second)
		}
	}
}
