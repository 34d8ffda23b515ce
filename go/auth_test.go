package ksr

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

func (s *server) login(user string, options ...grpc.DialOption) *clientv3.Client {
	config := clientv3.Config{Endpoints: []string{s.address}, Username: user, Password: "secret", Logger: zap.NewNop(), DialOptions: options}
	client := must(clientv3.New(config))
	s.t.Cleanup(func() { client.Close() })
	return client
}

// startServerWithAuth returns an etcd whose user "agent" may read only the firewall of the node n1. It also returns the
// steps of a firewall history, of which the first is already written.
func startServerWithAuth(t *testing.T) (*server, []historyStep) {
	etcd := startServer(t)
	ctx := withTimeout(t)
	history := cases[historyStep](t, "histories.json")
	steps := history[slices.IndexFunc(history, func(each testCase[historyStep]) bool {
		return each.Name == "sets are followed while they are named"
	})].Steps
	etcd.write(steps[0].Write)
	for _, name := range []string{"root", "agent"} {
		must(etcd.client.UserAdd(ctx, name, "secret"))
		must(etcd.client.RoleAdd(ctx, name))
		must(etcd.client.UserGrantRole(ctx, name, name))
	}
	for _, prefix := range []string{"firewall/nodes/n1/", "firewall/sets/", "status/firewall/"} {
		keys := prefixRange(defaultPrefix + prefix)
		must(etcd.client.RoleGrantPermission(ctx, "agent", keys.start, keys.end, clientv3.PermissionType(clientv3.PermRead)))
	}
	must(etcd.client.AuthEnable(ctx))
	etcd.client = etcd.login("root")
	return etcd, steps
}

// revokeTokens sets the agent's password again. etcd then refuses all its tokens, and the agent can still log in.
func (s *server) revokeTokens(ctx context.Context) error {
	_, err := s.client.UserChangePassword(ctx, "agent", "secret")
	return err
}

// beforeEachStream calls do when the client has fetched a token for a new stream, and before the stream uses it.
func beforeEachStream(do func(context.Context) error) grpc.DialOption {
	return grpc.WithChainStreamInterceptor(func(ctx context.Context, stream *grpc.StreamDesc, c *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
		if err := do(ctx); err != nil {
			return nil, err
		}
		return open(ctx, stream, c, method, options...)
	})
}

// expectWhileConnected waits for the step's objects, and fails if the view says meanwhile that it is disconnected.
func expectWhileConnected(t *testing.T, view *View, step historyStep) {
	t.Helper()
	until(t, view, func(batch *Batch) bool {
		if errors.Is(batch.Stale, ErrDisconnected) {
			t.Error(batch.Stale)
		}
		return maps.Equal(objectsOf(view), step.Objects)
	})
}

// expectNewSet makes a policy name a new set, and then changes that set, which only a new watcher can see.
func expectNewSet(t *testing.T, etcd *server, view *View, steps []historyStep) {
	t.Helper()
	etcd.write(steps[2].Write)
	expectWhileConnected(t, view, steps[3])
	etcd.write(steps[4].Write)
	expectWhileConnected(t, view, steps[5])
}

func TestANarrowRoleAndALostTokenCostNoFreshness(t *testing.T) {
	t.Parallel()
	etcd, steps := startServerWithAuth(t)
	ctx := withTimeout(t)
	view := must(Follow(t.Context(), etcd.login("agent"), ForFirewall("n1"), quiet))
	expectStep(t, view, steps[1])
	// The first state comes from a read. This change shows that the stream is open too.
	etcd.write(writes{"firewall/sets/peers/x/shop/a": []byte(`{"member": {"ips": ["10.0.0.4"]}}`)})
	expectWhileConnected(t, view, historyStep{Objects: map[string]string{"db": "10.0.0.4"}})
	must(0, etcd.revokeTokens(ctx))
	expectNewSet(t, etcd, view, steps)

	denied := must(Follow(t.Context(), etcd.login("agent"), ForFirewall("n2"), quiet))
	if err := must(denied.Next(ctx)).Stale; !errors.Is(err, rpctypes.ErrPermissionDenied) || !strings.Contains(err.Error(), "nodes/n2/") {
		t.Errorf("another node gives %v", err)
	}
}

func TestATokenThatIsLostWhileAStreamOpensIsRenewed(t *testing.T) {
	t.Parallel()
	etcd, steps := startServerWithAuth(t)
	var streams atomic.Int64
	client := etcd.login("agent", beforeEachStream(func(ctx context.Context) error {
		if streams.Add(1) > 2 {
			return nil
		}
		return etcd.revokeTokens(ctx)
	}))
	view := must(Follow(t.Context(), client, ForFirewall("n1"), quiet))
	expectWhileConnected(t, view, steps[1])
	expectNewSet(t, etcd, view, steps)
}

func TestTokensThatAreAlwaysRefusedMakeTheViewStale(t *testing.T) {
	t.Parallel()
	etcd, _ := startServerWithAuth(t)
	view := must(Follow(t.Context(), etcd.login("agent", beforeEachStream(etcd.revokeTokens)), ForFirewall("n1"), quiet))
	until(t, view, func(batch *Batch) bool { return errors.Is(batch.Stale, rpctypes.ErrInvalidAuthToken) })
}
