package ksr

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/connectivity"
)

// What counts as a prompt answer grows by this after each wait, so a reader whose etcd is always slow gets in too.
const prompt = 100 * time.Millisecond

// waitForTurn goes on only when etcd answers promptly. Thousands of readers come at one moment, and if all asked
// for their keys, all would time out, and ksr with them.
func (f *follower) waitForTurn(ctx context.Context) error {
	for waits := 0; ; waits++ {
		asked := time.Now()
		if _, err := get(ctx, f.etcd, f.scopes[0].keys.start); err != nil {
			return err
		}
		if time.Since(asked) <= prompt*time.Duration(waits+1) {
			return nil
		}
		sleep(ctx, backoff(time.Second, 16*time.Second, waits))
	}
}

// retryAfter is how long to wait after an error, which follows this many others.
func retryAfter(err error, state connectivity.State, failures int) time.Duration {
	// A time-out on a good connection may mean a crowd, which quick retries would keep up for ever.
	isCrowded := errors.Is(err, context.DeadlineExceeded) && state == connectivity.Ready
	if isCrowded || errors.Is(err, rpctypes.ErrPermissionDenied) {
		return backoff(time.Second, 20*time.Second, failures)
	}
	return backoff(50*time.Millisecond, 2*time.Second, failures)
}

// backoff doubles with each attempt, and adds up to as much again.
func backoff(shortest, longest time.Duration, attempts int) time.Duration {
	least := min(shortest<<min(attempts, 10), longest/2)
	return least + rand.N(least)
}
