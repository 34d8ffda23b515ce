package ksr

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// The member is probed when it has answered no read for this long, which is longer than the time between polls.
	probeAfter = 19 * time.Second
	// The member has this long to answer the probe. Any read that takes less is prompt.
	headStart = 2 * time.Second
	// A slow member may mean that the whole etcd is busy, and a connection costs it far more than a poll. So unless the
	// member falls silent after a prompt answer, a search for another comes only this long after that answer, and after
	// the last search.
	betweenSearches = time.Minute
	// A connection that takes this long is reported, and soon has a second attempt beside it.
	slowConnection    = 5 * time.Second
	connectionTimeout = 2 * time.Minute
	// The back-off is reset after a connection has lasted this long.
	healthyAfter = 10 * time.Second
)

// A follower keeps a mirror equal to etcd, as docs/protocol.md describes, and posts each state to the mailbox.
//
// A slow answer may mean a lagging member, a dead connection, or an etcd that is busy with thousands of readers. So no
// request is given up for being slow. A new connection competes with it, and the first answer wins.
type follower struct {
	settings
	*mirror
	mailbox *mailbox
	// saver is nil unless the view has a state file.
	saver     *saver
	endpoints func() []string
	dial      func(ctx context.Context, endpoint string) (connection, error)
	random    *rand.Rand
	// jitter is between 0 and 1. It stretches every back-off, so that readers do not retry together.
	jitter float64
	// The fastest poll so far took this long, which shows how far away etcd is.
	fastestPoll  time.Duration
	hasConnected bool
}

func (f *follower) run(ctx context.Context) {
	ctx = clientv3.WithRequireLeader(ctx)
	for failures := 0; ; failures++ {
		conn, err := f.connect(ctx, func() { f.reportSilence(slowConnection) })
		connected := time.Now()
		for conn != nil {
			conn, err = f.followOn(ctx, conn)
		}
		if ctx.Err() != nil {
			return
		} else if time.Since(connected) > healthyAfter {
			failures = 0
		}
		f.mailbox.expectState()
		wait := f.backoff(50*time.Millisecond, 2*time.Second, failures)
		if needsOperator(err) {
			wait = f.backoff(time.Second, 20*time.Second, failures)
		}
		if errors.Is(err, rpctypes.ErrPermissionDenied) {
			err = fmt.Errorf("%w; the user's role must be able to read %q", err, f.neededPrefixes())
		}
		if err != errRestart && !errors.Is(err, rpctypes.ErrCompacted) {
			f.mailbox.report(&StaleError{Err: fmt.Errorf("%w: %w", ErrDisconnected, err)})
		}
		sleep(ctx, wait)
	}
}

// followOn returns the connection that has overtaken conn, or else the error that has ended it.
func (f *follower) followOn(ctx context.Context, conn connection) (connection, error) {
	defer conn.Close()
	if f.hasConnected {
		f.mailbox.reconnects.Add(1)
	}
	f.hasConnected = true
	ctx, cancel := context.WithCancel(ctx)
	a := &attempt{follower: f, ctx: ctx, conn: conn, access: readsHeartbeat}
	connected := time.Now()
	a.confirmed.Store(&connected)
	a.lastPrompt.Store(&connected)
	other := make(chan connection, 1)
	go func() {
		defer cancel()
		other <- a.replaceWhenSlow()
	}()
	err := a.run()
	cancel()
	return <-other, err
}

// replaceWhenSlow returns a new connection once that answers sooner than the attempt's own, or nil at the attempt's end.
func (a *attempt) replaceWhenSlow() (other connection) {
	var probed, searched time.Time
	for other == nil && a.ctx.Err() == nil {
		if wait := probeAfter - min(time.Since(probed), time.Since(*a.confirmed.Load())); wait > 0 {
			sleep(a.ctx, wait)
			continue
		}
		probed = time.Now()
		ctx, answered := context.WithCancel(a.ctx)
		go func(sent time.Time) {
			if a.probe(ctx, a.conn, false) == nil {
				a.confirm(sent)
				answered()
			}
		}(probed)
		if a.isSilentAfterHeadStart(ctx) || time.Since(*a.lastPrompt.Load()) >= betweenSearches {
			if searched.After(*a.lastPrompt.Load()) {
				sleep(ctx, betweenSearches-time.Since(searched))
			}
			if ctx.Err() == nil {
				searched = time.Now()
				other = a.findAnother(ctx)
			}
		}
		answered()
	}
	return other
}

// confirm records that the member has answered a linearizable read.
func (a *attempt) confirm(sent time.Time) {
	a.confirmed.Store(&sent)
	if time.Since(sent) < headStart {
		a.lastPrompt.Store(&sent)
	}
}

// isSilentAfterHeadStart reports whether the member has answered neither the probe nor a poll by then, and posts why.
func (a *attempt) isSilentAfterHeadStart(ctx context.Context) bool {
	briefly, cancel := context.WithTimeout(ctx, headStart)
	defer cancel()
	err := a.probe(briefly, a.conn, true)
	if <-briefly.Done(); ctx.Err() != nil || time.Since(*a.confirmed.Load()) < probeAfter {
		return false
	} else if err != nil {
		a.reportSilence(headStart)
	} else {
		a.mailbox.report(&StaleError{Err: ErrBehind})
	}
	return true
}

func (a *attempt) findAnother(ctx context.Context) connection {
	for ; ctx.Err() == nil; sleep(ctx, slowConnection) {
		if other, err := a.connect(ctx, func() {}); err == nil {
			return other
		}
	}
	return nil
}

// connect returns the first connection whose member answers a linearizable read. It tries all endpoints at once, and
// again while they are silent, because a new connection may lead to another member.
func (f *follower) connect(ctx context.Context, whenSlow func()) (connection, error) {
	ctx, cancel := context.WithTimeout(ctx, connectionTimeout)
	defer cancel()
	found, failed := make(chan connection), make(chan error)
	try := func(endpoint string) {
		conn, err := f.dial(ctx, endpoint)
		if err == nil {
			err = f.probe(ctx, conn, false)
		}
		success, failure := found, failed
		if err == nil {
			failure = nil
		} else {
			success = nil
		}
		select {
		case success <- conn:
			return
		case failure <- err:
		case <-ctx.Done():
		}
		if conn != nil {
			conn.Close()
		}
	}
	for round, running, again := 0, 0, time.After(0); ; {
		select {
		case <-again:
			if round > 0 {
				whenSlow()
			}
			for _, endpoint := range f.endpoints() {
				running++
				go try(endpoint)
			}
			again = time.After(f.backoff(slowConnection, time.Minute, round))
			round++
		case conn := <-found:
			return conn, nil
		case err := <-failed:
			if running--; running == 0 || needsOperator(err) {
				return nil, err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// probe reads one key. A member answers a serializable read from what it has, however far behind it is.
func (f *follower) probe(ctx context.Context, conn connection, serializable bool) error {
	request := &pb.RangeRequest{Key: []byte(f.scopes[0].keys.start), CountOnly: true, Serializable: serializable}
	_, _, err := query(ctx, conn, []*pb.RangeRequest{request}, 0, func(time.Time) {})
	return err
}

func (f *follower) neededPrefixes() (needed []string) {
	for _, s := range f.scopes {
		if needed = append(needed, s.keys.start); s.links != nil {
			needed = append(needed, f.clusterPrefix(f.cluster)+"firewall/sets/")
		}
	}
	for _, w := range f.writers {
		needed = append(needed, w.status)
	}
	return needed
}

func (f *follower) reportSilence(waited time.Duration) {
	f.mailbox.report(&StaleError{Err: fmt.Errorf("%w: no answer in %v: %w", ErrDisconnected, waited, context.DeadlineExceeded)})
}

func (f *follower) backoff(shortest, longest time.Duration, attempts int) time.Duration {
	return time.Duration(float64(min(shortest<<min(attempts, 10), longest/2)) * (1 + f.jitter))
}

// needsOperator reports whether a retry is unlikely to help. Each one may make etcd check a password, which is costly.
func needsOperator(err error) bool {
	return errors.Is(err, rpctypes.ErrPermissionDenied) || errors.Is(err, rpctypes.ErrAuthFailed) || isTokenError(err)
}

func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}
