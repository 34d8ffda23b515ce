package ksr

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"example.com/ksr/ksrv1"
)

// slowReads records the reads of a client, and delays the next toHold reads of the single key that the follower times.
type slowReads struct {
	sync.Mutex
	toHold int
	asked  []string
}

func (s *slowReads) intercept(ctx context.Context, method string, request, reply any, c *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if read, isRead := request.(*pb.RangeRequest); isRead && s.holds(read) {
		sleep(ctx, 3*latencyLimit)
	}
	return invoke(ctx, method, request, reply, c, options...)
}

func (s *slowReads) holds(read *pb.RangeRequest) bool {
	s.Lock()
	defer s.Unlock()
	kind := "other"
	if string(read.Key) == defaultPrefix+"pods/" && len(read.RangeEnd) > 0 {
		kind = "all"
	} else if string(read.Key) == defaultPrefix+"pods/" && s.toHold > 0 {
		kind = "held"
		s.toHold = s.toHold - 1
	} else if string(read.Key) == defaultPrefix+"pods/" && !read.CountOnly {
		kind = "timed"
	}
	s.asked = append(s.asked, kind)
	return kind == "held"
}

func TestASlowEtcdIsAskedOnlyForSingleKeys(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	reads := &slowReads{toHold: 2}
	view := must(Follow(t.Context(), connect(t, etcd.address, grpc.WithChainUnaryInterceptor(reads.intercept)), All[*ksrv1.Pod](), quiet))
	until(t, view, func(batch *Batch) bool { return errors.Is(batch.Stale, ErrIncomplete) })
	reads.Lock()
	expectSame(t, "the first requests", reads.asked[:2], []string{"held", "held"})
	reads.toHold = 1
	reads.asked = nil
	reads.Unlock()

	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}")})
	until(t, view, func(batch *Batch) bool { return batch.First })
	reads.Lock()
	defer reads.Unlock()
	if held := slices.Index(reads.asked, "held"); held < 0 || slices.Index(reads.asked, "all") < held {
		t.Errorf("it did not time etcd before it read its keys: %v", reads.asked)
	}
}

func TestAViewIsNotCurrentWhileItBacksOff(t *testing.T) {
	t.Parallel()
	client := connect(t, startServer(t).address, grpc.WithChainUnaryInterceptor((&slowReads{toHold: 1}).intercept))
	view := must(newView(t.Context(), []Option{All[*ksrv1.Pod](), quiet}))
	f := newFollower(client, view.settings, view.scopes, view.mailbox)
	f.report(update{revision: 1})
	must(0, f.waitForAdmission(withTimeout(t)))
	until(t, view, func(batch *Batch) bool { return errors.Is(batch.Stale, ErrBehind) })
}

func TestWaitingToReadDoesNotCountAsFollowing(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}")})
	client := connect(t, etcd.address, grpc.WithChainUnaryInterceptor((&slowReads{toHold: 1}).intercept))
	view := must(newView(t.Context(), []Option{All[*ksrv1.Pod](), quiet}))
	f := newFollower(client, view.settings, view.scopes, view.mailbox)
	if followed := must(f.attempt(withTimeout(t))); followed != 0 || f.reload != none {
		t.Errorf("a load counted as following for %v, and left the cause %v", followed, f.reload)
	}
}

func TestAFailureCostsNoSecondAdmissionAfterTheLoad(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	reads := &slowReads{}
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}")})
	var hasFailed atomic.Bool
	failOnce := func(ctx context.Context, method string, request, reply any, c *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		if !hasFailed.Swap(true) {
			return status.Error(codes.Internal, "reset")
		}
		return invoke(ctx, method, request, reply, c, options...)
	}
	view := must(Follow(t.Context(), connect(t, etcd.address, grpc.WithChainUnaryInterceptor(failOnce, reads.intercept)), All[*ksrv1.Pod](), quiet))
	until(t, view, func(batch *Batch) bool { return batch.First })
	// Only a watcher can deliver this delete, so the follower has then finished whatever it does after the load.
	must(etcd.client.Delete(withTimeout(t), defaultPrefix+"status/pods/live"))
	until(t, view, func(batch *Batch) bool { return errors.Is(batch.Stale, ErrNoReflector) })
	reads.Lock()
	defer reads.Unlock()
	for _, kind := range slices.Backward(reads.asked) {
		if kind == "all" {
			return
		} else if kind == "timed" {
			break
		}
	}
	t.Errorf("it timed etcd again after it had read its keys: %v", reads.asked)
}

func TestARestartOfEtcdCostsAnAdmissionAndNoLoad(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	reads := &slowReads{}
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}")})
	view := must(Follow(t.Context(), connect(t, etcd.address, grpc.WithChainUnaryInterceptor(reads.intercept)), All[*ksrv1.Pod](), quiet))
	until(t, view, func(batch *Batch) bool { return batch.First })
	reads.Lock()
	reads.asked = nil
	reads.Unlock()

	kill(etcd.process)
	until(t, view, func(batch *Batch) bool { return errors.Is(batch.Stale, ErrDisconnected) })
	etcd.start()
	until(t, view, func(batch *Batch) bool { return batch.Stale == nil })
	reads.Lock()
	defer reads.Unlock()
	if !slices.Contains(reads.asked, "timed") || slices.Contains(reads.asked, "all") {
		t.Errorf("it should time etcd and then resume, but asked for %v", reads.asked)
	}
}

func TestOnlyTimeOutsOnAGoodConnectionAreRetriedSlowly(t *testing.T) {
	var failed failures
	for range 10 {
		down := failed.wait(context.DeadlineExceeded, connectivity.TransientFailure)
		broken := failed.wait(errors.New("reset"), connectivity.Ready)
		if max(down, broken) > 2*time.Second {
			t.Errorf("it waits %v for an etcd that is down, and %v after a break", down, broken)
		}
	}
	for _, least := range []time.Duration{1, 2, 4, 8, 10, 10} {
		if wait := failed.wait(context.DeadlineExceeded, connectivity.Ready); wait < least*time.Second || wait > 2*least*time.Second {
			t.Errorf("with an overloaded etcd it waits %v, and not %d s or up to twice that", wait, least)
		}
	}
}
