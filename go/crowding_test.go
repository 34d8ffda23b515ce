package ksr

import (
	"context"
	"errors"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"example.com/ksr/ksrv1"
)

func TestASlowEtcdIsAskedForNothingLarge(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}")})
	calls := 0
	slowAtFirst := func(ctx context.Context, method string, request, reply any, c *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		if read, isRead := request.(*pb.RangeRequest); isRead && calls < 2 {
			calls++
			if len(read.RangeEnd) > 0 || string(read.Key) != home+"pods/" {
				t.Errorf("request %d is for %s, up to %q", calls, read.Key, read.RangeEnd)
			}
			sleep(ctx, 3*prompt)
		}
		return invoke(ctx, method, request, reply, c, options...)
	}
	client := connect(t, etcd.address, grpc.WithChainUnaryInterceptor(slowAtFirst))
	view := must(Follow(t.Context(), client, All[*ksrv1.Pod](), quiet))
	until(t, view, func(batch *Batch) bool { return batch.First })
}

func TestOnlyTimeOutsOnAGoodConnectionAreRetriedSlowly(t *testing.T) {
	if wait := retryAfter(context.DeadlineExceeded, connectivity.Ready, 100); wait < 10*time.Second || wait > 20*time.Second {
		t.Errorf("in a crowd it waits %v", wait)
	}
	down, broken := retryAfter(context.DeadlineExceeded, connectivity.TransientFailure, 100), retryAfter(errors.New("reset"), connectivity.Ready, 100)
	if max(down, broken) > 2*time.Second {
		t.Errorf("it waits %v for an etcd that is down, and %v after a break", down, broken)
	}
}
