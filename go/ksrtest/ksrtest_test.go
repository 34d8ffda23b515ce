package ksrtest_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"example.com/ksr"
	"example.com/ksr/ksrtest"
	"example.com/ksr/ksrv1"
)

// These tests cover the store in memory, and with it snapshots and metrics. tests/v1/without_servers.rs has the same.

// scripts/test builds this program.
var ksrProgram = cmp.Or(os.Getenv("CARGO_TARGET_DIR"), "../../target") + "/debug/ksr"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func pod(name, node string) *ksrv1.Pod {
	return &ksrv1.Pod{Metadata: &ksrv1.Metadata{Namespace: "shop", Name: name}, Node: node}
}

func expect[T comparable](t *testing.T, got, expected T) {
	t.Helper()
	if got != expected {
		t.Errorf("got %v, and expected %v", got, expected)
	}
}

// next returns nil if no batch is waiting. It needs the clock of synctest.
func next(view *ksr.View) *ksr.Batch {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	batch, _ := view.Next(ctx)
	return batch
}

func changes(batch *ksr.Batch) (text string) {
	for _, change := range ksr.Changes[*ksrv1.Pod](batch) {
		text += map[bool]string{true: "+", false: "-"}[change.New != nil] + change.Key
	}
	return text
}

func preview(manifests string, flags ...string) []byte {
	command := exec.Command(ksrProgram, append([]string{"preview", "-f", "-", "-o", "json"}, flags...)...)
	command.Stdin, command.Env = strings.NewReader(manifests), []string{}
	return must(command.Output())
}

// A failure records why a test would have failed.
type failure struct {
	testing.TB
	text string
}

func (f *failure) Fatal(args ...any) { f.Fatalf("%s", fmt.Sprint(args...)) }
func (f *failure) Fatalf(format string, args ...any) {
	f.text = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func expectFailure(t *testing.T, says string, use func(*ksrtest.Store)) {
	t.Helper()
	f := &failure{TB: t}
	var done sync.WaitGroup
	done.Go(func() { use(ksrtest.NewStore(f)) })
	if done.Wait(); !strings.Contains(f.text, says) {
		t.Errorf("%q is not in %q", says, f.text)
	}
}

func TestViewsGetEachWriteAtOnceAndNothingWhileTheyAreStale(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := ksrtest.NewStore(t)
		store.Put(pod("web", "n1"))
		all := must(ksr.Follow(t.Context(), store.Client(), ksr.All[*ksrv1.Pod]()))
		onN1 := must(ksr.Follow(t.Context(), store.Client(), ksr.PodsOnNode("n1")))
		for _, view := range []*ksr.View{all, onN1} {
			batch := next(view)
			expect(t, batch.First && batch.Stale == nil, true)
			expect(t, changes(batch), "+shop/web")
		}
		store.Put(pod("web", "n2"))
		expect(t, changes(next(onN1)), "-shop/web")
		expect(t, changes(next(all)), "+shop/web")

		store.MakeStale(ksr.ErrBehind)
		store.Delete(pod("web", ""))
		store.Put(pod("db", "n1"))
		batch := next(all)
		expect(t, changes(batch) == "" && errors.Is(batch.Stale, ksr.ErrBehind), true)
		late := must(ksr.Follow(t.Context(), store.Client(), ksr.All[*ksrv1.Pod]()))
		expect(t, errors.Is(next(late).Stale, ksr.ErrBehind) && !late.HasState(), true)
		store.MakeCurrent()
		expect(t, changes(next(all)), "-shop/web+shop/db")
		expect(t, changes(next(late)), "+shop/db")

		store.WithCluster("/ksr", "west").Put(pod("far", ""))
		expect(t, next(all), nil)
		expect(t, fmt.Sprint(must(ksr.Clusters(t.Context(), store.Client(), "/ksr"))), "[default west]")
	})
	expectFailure(t, "has no name", func(store *ksrtest.Store) { store.Put(&ksrv1.Pod{}) })
	expectFailure(t, "set its namespace", func(store *ksrtest.Store) { store.Put(&ksrv1.Pod{Metadata: &ksrv1.Metadata{Name: "web"}}) })
}

func TestASnapshotKeepsItsObjectsOnAnotherGoroutine(t *testing.T) {
	store := ksrtest.NewStore(t)
	view := must(ksr.Follow(t.Context(), store.Client(), ksr.All[*ksrv1.Pod](), ksr.Custom("notes", "/notes/")))
	var readers sync.WaitGroup
	for round := range 300 {
		store.Put(pod("web", fmt.Sprint(round)), pod(fmt.Sprint(round), ""))
		store.SetKey("/notes/a", fmt.Append(nil, round))
		must(view.Next(t.Context()))
		snapshot := view.Snapshot()
		readers.Go(func() {
			count := 0
			for range ksr.SnapshotObjects[*ksrv1.Pod](snapshot) {
				count++
			}
			web, _ := ksr.SnapshotGet[*ksrv1.Pod](snapshot, "shop/web")
			note, _ := ksr.SnapshotGet[[]byte](snapshot, "/notes/a")
			expect(t, fmt.Sprintf("%d %s %s", count, web.Node, note), fmt.Sprint(round+2, round, round))
		})
	}
	readers.Wait()
}

func TestAFirewallFromManifestsGivesVerdictsWithoutAnAllocation(t *testing.T) {
	manifests := string(must(os.ReadFile("../../tests/data/clients/shop.yaml")))
	firewallOf := func(manifests string) []byte { return preview(manifests, "--schema=v1", "--resources=firewall") }
	store := ksrtest.NewStore(t)
	view := must(ksr.Follow(t.Context(), store.Client(), ksr.ForFirewall("n1")))
	snapshots := []*ksr.Snapshot{view.Snapshot()}
	for _, each := range []string{manifests, manifests[:strings.LastIndex(manifests, "---")]} {
		store.WithCluster("/ksr", "default").LoadPreview(firewallOf(each))
		must(view.Next(t.Context()))
		snapshots = append(snapshots, view.Snapshot())
	}
	db, web, stranger := netip.MustParseAddr("10.1.1.6"), netip.MustParseAddr("10.1.1.5"), netip.MustParseAddr("10.1.1.9")
	for i, expected := range [][4]bool{{}, {true, false, false, false}, {true, true, true, false}} {
		var verdicts [4]bool
		admits := func(local, peer netip.Addr, port uint16) bool {
			return snapshots[i].Firewall().AllowsPacket(local, ksr.Ingress, peer, ksrv1.Protocol_PROTOCOL_TCP, port)
		}
		expect(t, testing.AllocsPerRun(100, func() {
			verdicts = [4]bool{admits(db, web, 5432), admits(db, web, 22), admits(db, stranger, 5432), admits(stranger, web, 5432)}
		}), 0)
		expect(t, verdicts, expected)
		expect(t, admits(db, netip.Addr{}, 5432), false)
	}

	expectFailure(t, "not the output", func(store *ksrtest.Store) { store.LoadPreview([]byte(manifests)) })
	expectFailure(t, "--schema v1", func(store *ksrtest.Store) { store.LoadPreview(preview(manifests, "--resources=pods")) })
	expectFailure(t, "the preview's cluster", func(store *ksrtest.Store) { store.WithCluster("/ksr", "west").LoadPreview(firewallOf(manifests)) })
}

func TestTheAppliedTimeWaitsForTheAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := ksrtest.NewStore(t)
		metrics := &ksr.Metrics{}
		ctx, stop := context.WithCancel(t.Context())
		view := must(ksr.Follow(ctx, store.Client(), ksr.PodsOnNode("n1"), ksr.WithMetrics(metrics, "pods")))
		refusal := func(name string) string {
			_, err := ksr.Follow(t.Context(), store.Client(), ksr.PodsOnNode("n1"), ksr.WithMetrics(metrics, name))
			return fmt.Sprint(err)
		}
		expect(t, strings.Contains(refusal("pods"), "its own name") && strings.Contains(refusal(`a"b`), "cannot name"), true)
		find := func(pattern string) []string {
			var page strings.Builder
			must(metrics.WriteTo(&page))
			return regexp.MustCompile(pattern).FindAllString(page.String(), -1)
		}
		expectApplied := func(until time.Time) {
			t.Helper()
			expect(t, find(`ksr_client_applied.*} .*`)[0], fmt.Sprintf(`ksr_client_applied_until_timestamp_seconds{view="pods"} %d.000`, until.Unix()))
		}
		// A write on another node advances the view's time, and causes no batch.
		advance := func() {
			time.Sleep(time.Second)
			store.Put(pod("other", "n2"))
			expect(t, next(view), nil)
		}

		first, firstTime := next(view), time.Now()
		advance()
		store.Put(pod("web", "n1"))
		second := next(view)
		expectApplied(time.Unix(0, 0))
		first.MarkApplied()
		advance()
		expectApplied(firstTime)
		second.MarkApplied()
		first.MarkApplied()
		expectApplied(view.CurrentUntil())
		advance()
		expectApplied(view.CurrentUntil())

		store.MakeStale(ksr.ErrNoReflector)
		expect(t, slices.Equal(find(`.*} 1\n`), []string{"ksr_client_stale{view=\"pods\",reason=\"no_reflector\"} 1\n"}), true)
		stop()
		expect(t, len(find("pods")), 0)
		expect(t, refusal("pods"), "<nil>")
	})
}
