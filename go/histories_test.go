package ksr

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// This file runs the follower through the seeded histories, and checks each state that it delivers.
// src/client/follower/tests.rs makes the same checks.

// scripts/test writes this file.
const historiesFile = "../.tools/histories.jsonl"

// An agent holds the states of one history.
type agent struct {
	*seededHistory
	t      *testing.T
	values map[string]string
	// shown has, for each key, the index of the latest of its versions in the cluster that the agent has been shown.
	shown                             map[string]int
	isCurrent                         bool
	updated, staleSince, currentUntil int64
}

func namedSet(_ string, value []byte) []string { return strings.Fields(string(value))[1:] }

func (a *agent) follows(key string) bool {
	for _, value := range a.values {
		if _, set, names := strings.Cut(value, " "); names && strings.HasPrefix(key, set) {
			return true
		}
	}
	return strings.HasPrefix(key, "/o/")
}

// firstMissed returns the time of the first change in the cluster that the agent lacks.
func (a *agent) firstMissed() int64 {
	first := int64(math.MaxInt64)
	for key, versions := range a.Cluster {
		held := upTo(versions, a.now(), func(v version) int64 { return v.begins }) - 1
		for versions[held].value != a.values[key] {
			held--
		}
		if held+1 < len(versions) && a.follows(key) {
			first = min(first, versions[held+1].begins)
		}
	}
	return first
}

func (a *agent) require(holds bool, what ...any) {
	if !holds {
		a.t.Fatal("at ", a.now(), ": ", what)
	}
}

func (a *agent) checkAge() {
	// Behind the proxy, a poll can overtake the events of a member that has just caught up.
	if a.Proxy && a.now() < a.updated+1500 {
		return
	}
	a.require(!a.isCurrent || a.firstMissed() >= a.now()-a.OldestCurrent, "an old state is current")
}

func (a *agent) apply(u update) {
	if a.checkAge(); a.isCurrent {
		a.staleSince = a.now()
	}
	for _, limits := range a.Recoveries {
		a.require(a.staleSince >= limits[0] || a.now() <= limits[1], "it was not current within", limits)
	}
	for _, limits := range a.Steady {
		a.require(a.now() < limits[0] || a.now() >= limits[1] || u.stale == nil, "it is needlessly stale:", u.stale)
	}
	var deleted []string
	for _, e := range u.edits {
		if e.deleted {
			deleted = append(deleted, e.key)
			delete(a.values, e.key)
			continue
		}
		index := slices.IndexFunc(a.Cluster[e.key], func(v version) bool { return v.value == string(e.value) })
		a.require(index >= a.shown[e.key], e.key, "went back to", string(e.value))
		a.values[e.key], a.shown[e.key] = string(e.value), index
	}
	for _, key := range slices.DeleteFunc(deleted, func(key string) bool { return !a.follows(key) }) {
		later := slices.IndexFunc(a.Cluster[key][a.shown[key]:], func(v version) bool { return v.begins <= a.now() && v.value == "" })
		a.require(later > 0, key, "was falsely deleted")
		a.shown[key] += later
	}
	for key := range a.values {
		a.require(a.follows(key), key, "is left over")
	}
	a.isCurrent, a.updated = u.stale == nil, a.now()
	a.checkAge()
	if !u.currentUntil.IsZero() && a.ClockOffset != nil {
		a.currentUntil = u.currentUntil.Sub(a.started).Milliseconds() - *a.ClockOffset
	}
	if a.isCurrent && !a.Proxy {
		a.require(a.currentUntil < a.firstMissed(), "it is not current until the time it says")
		a.require(slices.ContainsFunc(a.Stores, func(s storeHistory) bool { return a.equals(&s, u.revision) }), "the state is not that of its revision")
	}
}

func (a *agent) equals(store *storeHistory, revision int64) bool {
	stored := map[string]string{}
	for _, kv := range store.changes(keyRange{"/o/", "/t"}, 0, revision) {
		if kv.Version > 0 && a.follows(string(kv.Key)) {
			stored[string(kv.Key)] = string(kv.Value)
		}
	}
	return maps.Equal(stored, a.values)
}

func runHistory(t *testing.T, h *seededHistory, seed uint64) {
	h.requests = map[string][]int64{}
	// Readers do not affect each other, so each goes through the history on a clock of its own.
	for reader := range h.Readers {
		synctest.Test(t, func(t *testing.T) { runReader(t, h, seed+reader) })
	}
	for _, budget := range h.Budgets {
		sent := slices.DeleteFunc(slices.Clone(h.requests[budget.Kind]), func(at int64) bool { return at < budget.From || at >= budget.Until })
		if h.requests[budget.Kind] == nil {
			t.Errorf("no request is of the kind of %+v", budget)
		} else if len(sent) > budget.Most {
			t.Errorf("%d requests exceed %+v", len(sent), budget)
		}
	}
}

func runReader(t *testing.T, h *seededHistory, seed uint64) {
	h.started = time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(h.End)*time.Millisecond)
	defer cancel()
	random := rand.New(rand.NewPCG(seed, 0))
	f := &follower{
		settings: settings{root: "/ksr", cluster: "default"}, random: random, jitter: random.Float64(),
		mirror:    newMirror([]scope{{prefixRange("/o/"), []writerName{{defaultPrefix, "pods"}}, namedSet, false, ""}}),
		mailbox:   newMailbox(ctx, slog.New(slog.DiscardHandler)),
		endpoints: func() []string { return []string{""} },
		dial: func(context.Context, string) (connection, error) {
			h.count("connection")
			return &modelConnection{h, h.now()}, nil
		},
	}
	go f.run(ctx)
	a := &agent{seededHistory: h, t: t, values: map[string]string{}, shown: map[string]int{}}
	for ctx.Err() == nil {
		select {
		case <-f.mailbox.ready:
			a.apply(f.mailbox.take())
		case <-ctx.Done():
		}
	}
	a.require(a.isCurrent && a.firstMissed() == math.MaxInt64, "it has not recovered")
	// The cluster has been idle for longer than this.
	a.require(h.ClockOffset == nil || a.currentUntil > h.End-25_000, "its time has stopped")
}

func TestNoHistoryShowsAFalseDeleteAnOlderValueOrAnOldStateAsCurrent(t *testing.T) {
	t.Parallel()
	seed := uint64(0)
	for line := range bytes.Lines(must(os.ReadFile(historiesFile))) {
		h := &seededHistory{}
		must(0, json.Unmarshal(line, h))
		for i := range h.Stores {
			h.Stores[i].sortedKeys = slices.Sorted(maps.Keys(h.Stores[i].Keys))
		}
		t.Run(h.Name, func(t *testing.T) { runHistory(t, h, seed) })
		seed++
	}
	if seed == 0 {
		t.Error("there are no histories")
	}
}
