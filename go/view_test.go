package ksr

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"example.com/ksr/ksrv1"
)

const ballastBytes = 100_000

var reasons = map[string]error{
	"": nil, "disconnected": ErrDisconnected, "incomplete": ErrIncomplete, "no reflector": ErrNoReflector, "behind": ErrBehind,
}

type historyStep struct {
	Write          writes
	Do             string
	Stale          *string
	Objects        map[string]string
	Removed, Never []string
}

// write commits one transaction. If it writes a complete marker, it also creates the large pod if that is missing.
func (s *server) write(w writes) {
	ctx := withTimeout(s.t)
	var operations []clientv3.Op
	for _, e := range w.edits() {
		name := path.Base(e.key)
		value := string(e.value)
		switch {
		case e.deleted:
			operations = append(operations, clientv3.OpDelete(e.key))
		case name == "live" || strings.Contains(e.key, "/behind/"):
			operations = append(operations, clientv3.OpPut(e.key, value, clientv3.WithLease(must(s.client.Grant(ctx, 600)).ID)))
		case name == "complete" && must(s.client.Get(ctx, defaultPrefix+"pods/large/pod")).Count == 0:
			large := fmt.Sprintf(`{"metadata": {"name": "pod"}, "hostname": %q}`, strings.Repeat("x", ballastBytes))
			operations = append(operations, clientv3.OpPut(defaultPrefix+"pods/large/pod", large), clientv3.OpPut(e.key, value))
		case strings.HasPrefix(e.key, defaultPrefix+"pods/") && w[e.key[len(defaultPrefix):]][0] == '"':
			operations = append(operations, clientv3.OpPut(e.key, fmt.Sprintf(`{"metadata": {"name": %q}, "node": %q}`, name, value)))
		default:
			operations = append(operations, clientv3.OpPut(e.key, value))
		}
	}
	must(s.client.Txn(ctx).Then(operations...).Commit())
}

// sendHeartbeats stands in for a running ksr until the context ends.
func (s *server) sendHeartbeats(ctx context.Context) {
	lease := clientv3.WithLease(must(s.client.Grant(withTimeout(s.t), 600)).ID)
	for ; ctx.Err() == nil; sleep(ctx, 200*time.Millisecond) {
		value := fmt.Sprintf(`{"currentUntilUnixMs": %d}`, time.Now().UnixMilli())
		put := func(folder string) clientv3.Op {
			return clientv3.OpPut(defaultPrefix+"status/heartbeat/"+folder, value, lease)
		}
		_, _ = s.client.Txn(ctx).Then(put("pods"), put("firewall")).Commit()
	}
}

func (s *server) do(what string, r *relay) {
	ctx := withTimeout(s.t)
	switch what {
	case "cut", "repair":
		r.setCut(what == "cut")
	case "compact":
		must(s.client.Compact(ctx, must(s.client.Get(ctx, "health")).Header.Revision))
	case "wipe":
		s.replace("")
	case "back up":
		s.backUp()
	case "restore":
		s.replace(s.backup)
	case "delete all":
		must(s.client.Delete(ctx, "/ksr/", clientv3.WithPrefix()))
	case "pad":
		for range 50 {
			must(s.client.Put(ctx, "/other", ""))
		}
	default:
		s.t.Fatal("there is no such step:", what)
	}
}

func objectsOf(view *View) map[string]string {
	objects := map[string]string{}
	if firewall := view.Firewall(); firewall != nil {
		for name := range firewall.Pods() {
			var admitted []string
			for last := range byte(5) {
				if addr := netip.AddrFrom4([4]byte{10, 0, 0, last}); firewall.Allows(name, Ingress, addr, ksrv1.Protocol_PROTOCOL_TCP, 1) {
					admitted = append(admitted, addr.String())
				}
			}
			objects[path.Base(name)] = strings.Join(admitted, ",")
		}
		return objects
	}
	for key, pod := range Objects[*ksrv1.Pod](view) {
		if name, ok := strings.CutPrefix(key, "shop/"); ok {
			objects[name] = pod.Node
		}
	}
	return objects
}

func until(t *testing.T, view *View, done func(*Batch) bool) {
	t.Helper()
	for ctx := withTimeout(t); ; {
		if batch, err := view.Next(ctx); err != nil {
			t.Fatalf("gave up waiting; it is stale for %v", view.Stale())
		} else if done(batch) {
			return
		}
	}
}

func expectStep(t *testing.T, view *View, step historyStep) {
	t.Logf("waiting for %q and %v", *step.Stale, step.Objects)
	var removed []string
	before := objectsOf(view)
	until(t, view, func(*Batch) bool {
		now := objectsOf(view)
		for name := range before {
			if _, ok := now[name]; !ok {
				removed = append(removed, name)
			}
		}
		for name, value := range now {
			if slices.Contains(step.Never, value) {
				t.Errorf("%s was shown with %q", name, value)
			}
		}
		before = now
		return errors.Is(view.Stale(), reasons[*step.Stale]) && (step.Objects == nil || maps.Equal(now, step.Objects))
	})
	expectSame(t, "removed", removed, step.Removed)
}

func TestHistories(t *testing.T) {
	for _, c := range cases[historyStep](t, "histories.json") {
		for _, route := range []string{"direct", "proxy"} {
			if c.Direct && route == "proxy" {
				continue
			}
			t.Run(c.Name+"/"+route, func(t *testing.T) {
				t.Parallel()
				etcd := startServer(t)
				holds := All[*ksrv1.Pod]()
				target := etcd.address
				if route == "proxy" {
					target = etcd.startProxy()
				}
				if c.Firewall {
					holds = ForFirewall("n1")
				}
				r := startRelay(t, target)
				view := must(Follow(t.Context(), connect(t, r.address), holds, quiet))
				isRunning := false
				for _, step := range c.Steps {
					if step.Write != nil {
						isRunning = isRunning || step.Write["status/pods/live"] != nil || step.Write["status/firewall/live"] != nil
						etcd.write(step.Write)
					} else if step.Stale != nil {
						// The first state needs no heartbeat, so the revisions until then are the same in each run.
						ctx, stop := context.WithCancel(t.Context())
						var heartbeats sync.WaitGroup
						if isRunning && view.HasState() {
							heartbeats.Go(func() { etcd.sendHeartbeats(ctx) })
						}
						expectStep(t, view, step)
						stop()
						heartbeats.Wait()
					} else {
						isRunning = isRunning && step.Do != "wipe" && step.Do != "restore"
						etcd.do(step.Do, r)
					}
				}
				if times := r.replied.Load() / ballastBytes; c.ReadsOnce && route == "direct" && times != 1 {
					t.Errorf("the large pod was sent %d times", times)
				}
			})
		}
	}
}

func TestNoStateHasHalfATransactionAndNoChangeCostsARead(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	ctx := withTimeout(t)
	etcd.write(writes{"status/custom/a/complete": []byte("{}"), "status/custom/a/live": []byte("{}")})
	var calls atomic.Int64
	count := func(ctx context.Context, method string, request, reply any, c *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		calls.Add(1)
		return invoke(ctx, method, request, reply, c, options...)
	}
	client := connect(t, etcd.address, grpc.WithChainUnaryInterceptor(count))
	view := must(Follow(t.Context(), client, Custom("a", "/a/"), Custom("a", "/b/"), quiet))
	writeBoth := func(number int) {
		value := fmt.Sprint(number)
		brief := fmt.Sprint("/a/", number-1)
		operations := []clientv3.Op{clientv3.OpPut("/a/key", value), clientv3.OpPut("/b/key", value), clientv3.OpPut("/a/"+value, ""), clientv3.OpDelete(brief)}
		must(etcd.client.Txn(ctx).Then(operations...).Commit())
	}
	reaches := func(last string) func(*Batch) bool {
		return func(*Batch) bool {
			a, _ := Get[[]byte](view, "/a/key")
			if b, _ := Get[[]byte](view, "/b/key"); string(a) != string(b) {
				t.Errorf("one state has %s and %s", a, b)
			}
			return string(a) == last
		}
	}
	until(t, view, func(batch *Batch) bool { return batch.First })
	writeBoth(0)
	until(t, view, reaches("0"))
	before, started := calls.Load(), time.Now()
	var writer sync.WaitGroup
	writer.Go(func() {
		for number := range 300 {
			writeBoth(number + 1)
		}
	})
	until(t, view, reaches("300"))
	writer.Wait()
	if reads, polls := calls.Load()-before, 1+int64(time.Since(started)/pollEvery); before == 0 || reads > polls {
		t.Errorf("%d reads at the start, and %d after it", before, reads)
	}
}

func TestScopesHoldOnlyTheirObjects(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	named := writes{}
	for _, key := range []string{"nodes/n1", "nodes/n10", "services/a/web", "services/ab/web", "pods-by-node/n1/a/p", "pods-by-node/n10/a/q"} {
		named[key] = fmt.Appendf(nil, `{"metadata": {"name": %q}}`, path.Base(key))
	}
	named["services/a/junk"] = []byte(`"junk"`)
	etcd.write(named)
	for _, folder := range []string{"nodes", "services", "pods-by-node"} {
		etcd.write(writes{"status/" + folder + "/complete": []byte("{}")})
	}
	view := must(Follow(t.Context(), etcd.client, OneNode("n1"), InNamespace[*ksrv1.Service]("a"), PodsOnNode("n1"), quiet))
	batch := must(view.Next(withTimeout(t)))
	var stale *StaleError
	if !batch.First || !errors.As(batch.Stale, &stale) || stale.Err != ErrNoReflector || stale.Since.IsZero() {
		t.Errorf("the first batch is %+v", batch)
	}
	expectSame(t, "nodes", slices.Collect(values[*ksrv1.Node](&view.state).Keys()), []string{"n1"})
	expectSame(t, "services", slices.Collect(values[*ksrv1.Service](&view.state).Keys()), []string{"a/web"})
	expectSame(t, "pods", slices.Collect(values[*ksrv1.Pod](&view.state).Keys()), []string{"a/p"})
	if len(batch.Undecodable) != 1 || batch.Undecodable[0].Key != defaultPrefix+"services/a/junk" {
		t.Errorf("undecodable: %v", batch.Undecodable)
	}

	etcd.write(writes{"nodes/n1": []byte(`{"metadata": {"name": "n1"}, "ready": true}`)})
	if changes := Changes[*ksrv1.Node](must(view.Next(withTimeout(t)))); len(changes) != 1 || changes[0].Old.Ready || !changes[0].New.Ready {
		t.Errorf("changes: %v", changes)
	}

	misspelt := must(Follow(t.Context(), etcd.client, All[*ksrv1.Node](), WithCluster("/ksr", "defualt"), quiet))
	if err := must(misspelt.Next(withTimeout(t))).Stale; !errors.Is(err, ErrUnknownCluster) || !strings.Contains(err.Error(), `["default"]`) || misspelt.HasState() {
		t.Errorf("a misspelt cluster gives %v", err)
	}
}

func TestASilentStoreIsNoticed(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}")})
	ctx, stop := context.WithCancel(t.Context())
	var views []*View
	for _, address := range []string{etcd.address, etcd.startProxy()} {
		views = append(views, must(Follow(ctx, connect(t, address), All[*ksrv1.Pod](), quiet)))
	}
	for _, signal := range []syscall.Signal{syscall.SIGCONT, syscall.SIGSTOP, syscall.SIGCONT} {
		must(0, etcd.process.Process.Signal(signal))
		for _, view := range views {
			until(t, view, func(batch *Batch) bool {
				return errors.Is(batch.Stale, map[syscall.Signal]error{syscall.SIGSTOP: ErrDisconnected}[signal])
			})
		}
	}
	stop()
	for range views[0].Batches() {
		t.Error("a batch came after the context had ended")
	}
}

func TestAViewWithoutEtcdSaysWhyAndEndsWithItsClient(t *testing.T) {
	t.Parallel()
	client := connect(t, freeAddress(t))
	view := must(Follow(t.Context(), client, All[*ksrv1.Pod](), quiet))
	if view.Stale() == nil {
		t.Error("it is current before it has a state")
	}
	until(t, view, func(batch *Batch) bool { return strings.Contains(batch.Stale.Error(), "connection refused") })
	client.Close()
	for batch := range view.Batches() {
		t.Log(batch.Stale)
	}
}

func TestAClientWithoutAConnectionIsRefused(t *testing.T) {
	for _, client := range []*clientv3.Client{nil, clientv3.NewCtxClient(t.Context())} {
		if _, err := Follow(t.Context(), client, All[*ksrv1.Pod]()); err == nil || !strings.Contains(err.Error(), "clientv3.New") {
			t.Errorf("the error is %v", err)
		}
	}
}

func TestTheTimeUntilWhichAViewIsCurrentAdvancesWithoutABatch(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}")})
	go etcd.sendHeartbeats(t.Context())
	view := must(Follow(t.Context(), etcd.client, All[*ksrv1.Pod](), quiet))
	until(t, view, func(batch *Batch) bool { return batch.Stale == nil })
	for ctx, started := withTimeout(t), time.Now(); !view.CurrentUntil().After(started); {
		briefly, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		_, _ = view.Next(briefly)
		if cancel(); ctx.Err() != nil {
			t.Fatalf("it is current until %v", view.CurrentUntil())
		}
	}
}
