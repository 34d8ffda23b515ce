package ksr

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/connectivity"
)

// A reader proceeds if etcd answers within latencyLimit. The limit grows by the same amount after each wait, so that a
// reader also gets through to an etcd that is always slow.
const latencyLimit = 100 * time.Millisecond

// waitForAdmission backs off until etcd answers a small read quickly. Thousands of readers can connect at the same
// moment. If they all read their keys at once, their requests would time out, and so would ksr's.
func (f *follower) waitForAdmission(ctx context.Context) error {
	for {
		wasConnected, asked := f.etcd.ActiveConnection().GetState() == connectivity.Ready, time.Now()
		if _, err := get(ctx, f.etcd, f.scopes[0].keys.start); err != nil {
			return err
		}
		if time.Since(asked) <= latencyLimit*time.Duration(f.admissionWaits+1) {
			return nil
		}
		if f.reported.revision > 0 && f.reported.stale == nil {
			f.reportStale(&StaleError{Err: ErrBehind})
		}
		if !wasConnected {
			// The measured time included connecting, so measure again without waiting.
			continue
		}
		sleep(ctx, backoff(time.Second, 16*time.Second, f.admissionWaits))
		f.admissionWaits++
	}
}

// The retry back-off is reset after the follower has watched the objects for this long.
const resetBackoffAfter = 10 * time.Second

// failures counts the errors since the follower last worked well.
type failures struct{ quick, slow int }

// wait counts an error, and returns how long to wait before the next attempt.
func (f *failures) wait(err error, state connectivity.State) time.Duration {
	// A timeout on a working connection may mean that etcd is overloaded, and quick retries would keep it overloaded.
	isOverloaded := errors.Is(err, context.DeadlineExceeded) && state == connectivity.Ready
	if isOverloaded || errors.Is(err, rpctypes.ErrPermissionDenied) {
		f.slow++
		return backoff(time.Second, 20*time.Second, f.slow-1)
	}
	f.quick++
	return backoff(50*time.Millisecond, 2*time.Second, f.quick-1)
}

// backoff returns a wait that doubles with each attempt, plus a random jitter of up to the same length.
func backoff(shortest, longest time.Duration, attempts int) time.Duration {
	least := min(shortest<<min(attempts, 10), longest/2)
	return least + rand.N(least)
}
