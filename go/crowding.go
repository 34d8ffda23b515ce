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
	for {
		wasConnected, asked := f.etcd.ActiveConnection().GetState() == connectivity.Ready, time.Now()
		if _, err := get(ctx, f.etcd, f.scopes[0].keys.start); err != nil {
			return err
		}
		if time.Since(asked) <= prompt*time.Duration(f.turnWaits+1) {
			return nil
		}
		if f.told.revision > 0 && f.told.stale == nil {
			f.tellDoubt(&StaleError{Err: ErrBehind})
		}
		if !wasConnected {
			// The time included connecting, so the next request tells more.
			continue
		}
		sleep(ctx, backoff(time.Second, 16*time.Second, f.turnWaits))
		f.turnWaits++
	}
}

// Following for this long starts the waits between attempts anew.
const steady = 10 * time.Second

// failures counts the errors since the follower last worked well.
type failures struct{ quick, slow int }

// wait counts an error, and gives how long to wait after it.
func (f *failures) wait(err error, state connectivity.State) time.Duration {
	// A time-out on a good connection may mean a crowd, which quick retries would keep up for ever.
	isCrowded := errors.Is(err, context.DeadlineExceeded) && state == connectivity.Ready
	if isCrowded || errors.Is(err, rpctypes.ErrPermissionDenied) {
		f.slow++
		return backoff(time.Second, 20*time.Second, f.slow-1)
	}
	f.quick++
	return backoff(50*time.Millisecond, 2*time.Second, f.quick-1)
}

// backoff doubles with each attempt, and adds up to as much again.
func backoff(shortest, longest time.Duration, attempts int) time.Duration {
	least := min(shortest<<min(attempts, 10), longest/2)
	return least + rand.N(least)
}
