package ksr

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"example.com/ksr/ksrv1"
)

// The Rust client's tests read the same cases. The README in casesFolder describes them.
const (
	casesFolder   = "../tests/data/clients/"
	defaultPrefix = "/ksr/v1/default/"
	// The Rust tests write this file, so scripts/test must have run.
	randomFirewalls = "../../../.tools/firewall-cases.json"
)

var quiet = WithLogger(slog.New(slog.DiscardHandler))

type writes map[string]json.RawMessage

type testCase[Step any] struct {
	Name        string
	Firewall    bool
	Direct      bool
	WithoutNode bool `json:"without_node"`
	ReadsOnce   bool `json:"reads_once"`
	Steps       []Step
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func cases[Step any](t *testing.T, file string) (all []testCase[Step]) {
	if err := json.Unmarshal(must(os.ReadFile(casesFolder+file)), &all); err != nil || len(all) == 0 {
		t.Fatalf("%s: %d cases, %v", file, len(all), err)
	}
	return all
}

func (w writes) edits() (edits []edit) {
	for key, value := range w {
		e := edit{key: defaultPrefix + key, value: value, deleted: string(value) == "null"}
		var text string
		var binary struct{ Base64 string }
		if json.Unmarshal(value, &text) == nil {
			e.value = []byte(text)
		} else if json.Unmarshal(value, &binary) == nil && binary.Base64 != "" {
			e.value = must(base64.StdEncoding.DecodeString(binary.Base64))
		}
		edits = append(edits, e)
	}
	return edits
}

func (w writes) applyTo(v *View) *Batch {
	if batch := v.apply(update{edits: w.edits(), revision: 1}); batch != nil {
		return batch
	}
	return &Batch{}
}

func expectSame(t *testing.T, what string, got, expected []string) {
	t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(expected))) {
		t.Errorf("%s:\n     got %q\nexpected %q", what, got, expected)
	}
}

func describe(change Change[*Frontend]) string {
	f := change.New
	if f == nil {
		return fmt.Sprintf("remove %s %v", change.Key, change.Old)
	}
	text := fmt.Sprintf("%s %s %v %v", change.Key, f.Kind, f, f.Backends)
	add := func(applies bool, format string, values ...any) {
		if applies {
			text += fmt.Sprintf(format, values...)
		}
	}
	add(!slices.Equal(f.Backends, f.InternalBackends), " internal %v", f.InternalBackends)
	add(f.Refusal != "", " %s", f.Refusal)
	add(slices.ContainsFunc(f.BackendDetails, func(each Backend) bool { return each.Draining }), " draining")
	for _, each := range f.BackendDetails {
		add(each.Pod != "", " pod %s on %s in %s", each.Pod, each.Node, each.Zone)
	}
	isAt := func(backend Backend, addr netip.AddrPort) bool { return backend.Addr == addr }
	add(!slices.EqualFunc(f.BackendDetails, f.Backends, isAt) || !slices.EqualFunc(f.InternalBackendDetails, f.InternalBackends, isAt), " with wrong details")
	add(f.Local, " local")
	add(f.Affinity > 0, " affinity %v", f.Affinity.Seconds())
	add(len(f.SourceRanges) > 0, " from %v", f.SourceRanges)
	add(f.HealthCheckPort > 0, " health %d:%d", f.HealthCheckPort, f.LocalEndpoints)
	return text
}

func TestBackends(t *testing.T) {
	type step struct {
		Write   writes
		Changes []string
	}
	for _, c := range cases[step](t, "backends.json") {
		view := must(newView(t.Context(), []Option{ForBackends("here"), quiet}))
		backends := NewBackends("here")
		if c.WithoutNode {
			backends = NewBackendsWithoutNode()
		}
		programmed := map[string]*Frontend{}
		for i, step := range c.Steps {
			var got []string
			snapshot, before := backends.Snapshot(), slices.Collect(backends.All())
			for _, change := range backends.Apply(step.Write.applyTo(view)) {
				if got = append(got, describe(change)); change.Old != nil {
					delete(programmed, change.Old.String())
				}
				if change.New != nil {
					programmed[change.New.String()] = change.New
				}
			}
			expectSame(t, fmt.Sprintf("%s, step %d", c.Name, i), got, step.Changes)
			if !slices.Equal(slices.Collect(snapshot.All()), before) {
				t.Errorf("%s, step %d: the snapshot has changed", c.Name, i)
			}
			if all := slices.Collect(backends.All()); len(all) != len(programmed) {
				t.Errorf("%s, step %d: the changes add up to %v, and not to %v", c.Name, i, programmed, all)
			}
		}
	}
}

func TestFirewall(t *testing.T) {
	type step struct {
		Write       writes
		Pods, Sets  []string
		Undecodable int
		Owners      map[string]string
		Probes      [][7]any
	}
	for _, c := range slices.Concat(cases[step](t, "firewall.json"), cases[step](t, randomFirewalls)) {
		view := must(newView(t.Context(), []Option{ForFirewall("n1"), quiet}))
		for i, step := range c.Steps {
			what := fmt.Sprintf("%s, step %d", c.Name, i)
			batch := step.Write.applyTo(view)
			snapshot := view.Snapshot().Firewall()
			if step.Pods != nil {
				expectSame(t, what, batch.FirewallPods, step.Pods)
				expectSame(t, what, batch.FirewallSets, step.Sets)
			}
			if len(batch.Undecodable) != step.Undecodable {
				t.Errorf("%s: undecodable: %v", what, batch.Undecodable)
			}
			for addr, owner := range step.Owners {
				if got := view.Firewall().PodAt(netip.MustParseAddr(addr)).GetName(); got != owner {
					t.Errorf("%s: %s belongs to %q", what, addr, got)
				}
			}
			for _, probe := range step.Probes {
				direction := map[any]Direction{"ingress": Ingress, "egress": Egress}[probe[1]]
				peer := netip.MustParseAddr(probe[2].(string))
				port := uint16(probe[4].(float64))
				protocol := ksrv1.Protocol(ksrv1.Protocol_value["PROTOCOL_"+probe[3].(string)])
				if view.Firewall().Allows(probe[0].(string), direction, peer, protocol, port) != probe[5] {
					t.Errorf("%s: not so: %v", what, probe)
				}
				for _, local := range Addrs(snapshot.Pod(probe[0].(string)).GetIps()) {
					if snapshot.AllowsPacket(local, direction, peer, protocol, port) != (probe[5] == true && snapshot.PodAt(local) != nil) {
						t.Errorf("%s: not so for a packet at %v: %v", what, local, probe)
					}
				}
				reason := view.Firewall().Explain(probe[0].(string), direction, peer, protocol, port)
				if reason.Rule.Allow != probe[5] || probe[6] != nil && reason.String() != probe[6] {
					t.Errorf("%s: %v: the reason is: %v", what, probe, reason)
				}
			}
		}
	}
}

func TestAViewThatCannotWorkIsRefused(t *testing.T) {
	for says, options := range map[string][]Option{
		"empty":                          nil,
		`no namespace can be called "X"`: {InNamespace[*ksrv1.Pod]("X")},
		"no node can be called":          {ForBackends("")},
		"either from one node":           {All[*ksrv1.Pod](), PodsOnNode("n1")},
		"firewall of one node":           {ForFirewall("n1"), ForFirewall("n2")},
		"overlaps /ksr/v1/":              {Custom("notes", "/")},
		"no cluster can be called":       {All[*ksrv1.Pod](), WithCluster("/ksr", "a/b")},
		"must be a path":                 {All[*ksrv1.Pod](), WithCluster("ksr", "prod")},
	} {
		if _, err := Follow(t.Context(), nil, options...); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%q is not in %v", says, err)
		}
	}
}

func TestWhatWaitsForASlowCallerDoesNotOutgrowTheState(t *testing.T) {
	m := newMailbox(t.Context(), slog.New(slog.DiscardHandler))
	m.post(update{edits: []edit{{key: "old"}}}, time.Time{})
	m.take()
	for round := range int64(100) {
		brief := fmt.Sprint(round)
		m.post(update{edits: []edit{{key: brief}, {key: "old"}, {key: "hot", revision: round}}}, time.Time{})
		m.post(update{edits: []edit{{key: brief, deleted: true}, {key: "old", deleted: true}}}, time.Time{})
	}
	if got := fmt.Sprint(m.take().edits); got != "[{old [] true 0} {hot [] false 99}]" {
		t.Error(got)
	}
}
