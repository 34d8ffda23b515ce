package ksr

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
)

// errRestart asks for new watchers, and says nothing against the state.
var errRestart = errors.New("the watchers must be started again")

// A follower keeps spans equal to etcd, as docs/protocol.md describes, and posts their changes.
type follower struct {
	settings
	etcd    *clientv3.Client
	mailbox *mailbox
	scopes  []scope
	// writers are in the order of the scopes.
	writers []*writer
	named   map[writerName]*writer
	// objects has a span for each scope and each link, by its start.
	objects map[string]*span

	// reload says why everything must be read, if it must.
	reload cause
	// steadySince is since when the markers have been as they are, with no break in the connection.
	steadySince time.Time
	// checkpoint is what held at the last probe.
	checkpoint []fact
	// hasFailed is whether the last attempt failed, so that the next must wait its turn.
	hasFailed bool
	// turnWaits is how often it has found etcd slow since it last followed or failed.
	turnWaits int

	// ready is part of a state whose links have not all been read.
	ready        []edit
	linksChanged bool
	started      time.Time
	told         update
}

func newFollower(etcd *clientv3.Client, s settings, scopes []scope, m *mailbox) *follower {
	f := &follower{
		settings: s, etcd: etcd, mailbox: m, scopes: merge(scopes), reload: starting, started: time.Now(),
		named: map[writerName]*writer{}, objects: map[string]*span{},
	}
	for i, each := range f.scopes {
		f.objects[each.keys.start] = newSpan(each.keys, &f.scopes[i])
		for _, name := range each.writers {
			if f.named[name] == nil {
				f.named[name] = newWriter(name)
				f.writers = append(f.writers, f.named[name])
			}
			f.named[name].prefixes = append(f.named[name].prefixes, each.keys.start)
		}
	}
	return f
}

func (f *follower) run(ctx context.Context) {
	ctx = clientv3.WithRequireLeader(ctx)
	for failed := (failures{}); ; {
		followed, err := f.attempt(ctx)
		if followed > steady {
			failed = failures{}
		}
		switch {
		case ctx.Err() != nil:
			return
		case err == nil, errors.Is(err, errRestart):
		case errors.Is(err, errReplaced), errors.Is(err, rpctypes.ErrFutureRev):
			f.startOver(replaced)
		case errors.Is(err, rpctypes.ErrCompacted):
			f.startOver(lostPlace)
		default:
			f.hasFailed, f.turnWaits = true, 0
			f.distrustMarkers()
			f.tellDoubt(&StaleError{Err: fmt.Errorf("%w: %w", ErrDisconnected, f.explain(ctx, err))})
			sleep(ctx, failed.wait(err, f.etcd.ActiveConnection().GetState()))
		}
	}
}

// attempt loads if it must, and else follows. It gives how long it followed, since waiting is no sign of health.
func (f *follower) attempt(ctx context.Context) (followed time.Duration, err error) {
	if f.reload != none || f.hasFailed {
		f.hasFailed = false
		if err := f.waitForTurn(ctx); err != nil {
			return 0, err
		}
		if err := f.checkRole(ctx); err != nil {
			return 0, err
		}
	}
	if f.reload != none {
		return 0, f.load(ctx)
	}
	f.turnWaits = 0
	began := time.Now()
	err = f.follow(ctx)
	return time.Since(began), err
}

// explain adds what an error leaves out.
func (f *follower) explain(ctx context.Context, err error) error {
	if errors.Is(err, rpctypes.ErrPermissionDenied) {
		var needed []string
		for _, s := range f.scopes {
			if needed = append(needed, s.keys.start); s.links != nil {
				needed = append(needed, f.home(f.cluster)+"firewall/sets/")
			}
		}
		for _, w := range f.writers {
			needed = append(needed, w.status.start)
		}
		return fmt.Errorf("%w; the user's role must be able to read %q", err, needed)
	}
	if conn := f.etcd.ActiveConnection(); conn.GetState() == connectivity.TransientFailure {
		// clientv3's calls wait for a connection, and then say only that their time is up.
		ctx, cancel := context.WithTimeout(ctx, askAgainAfter)
		defer cancel()
		if _, cause := pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{}); status.Code(cause) == codes.Unavailable {
			return cause
		}
	}
	return err
}

func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}

func (f *follower) markers() (spans []*span) {
	for _, w := range f.writers {
		spans = append(spans, w.status)
		if w.seeLag {
			spans = append(spans, w.lag)
		}
	}
	return spans
}

func (f *follower) spans() []*span { return slices.AppendSeq(f.markers(), maps.Values(f.objects)) }

// revision is the highest that any span has reached.
func (f *follower) revision() (highest int64) {
	for _, s := range f.spans() {
		highest = max(highest, s.cursor)
	}
	return highest
}

func (f *follower) advance(revision int64) {
	for _, s := range f.spans() {
		s.cursor = max(s.cursor, revision)
	}
}

// vouchesFor reports whether a key that is missing from the span means a missing object.
func (f *follower) vouchesFor(s *span) bool {
	return !slices.ContainsFunc(s.scope.writers, func(name writerName) bool { return !f.named[name].isComplete() })
}

// trustTerms is for when the store is known to be the one that was followed.
func (f *follower) trustTerms() {
	for _, w := range f.writers {
		term, _ := w.term()
		w.knownTerm = max(w.knownTerm, term)
	}
}

// settle passes on the state, when all spans are at one revision. The stream may be nil.
func (f *follower) settle(ctx context.Context, watchers *stream) error {
	revision := f.revision()
	for f.collect(); f.linksChanged; f.collect() {
		if err := f.followLinks(ctx, watchers, revision); err != nil {
			return err
		}
	}
	f.tell(update{f.ready, revision, f.doubt()})
	f.ready = nil
	return nil
}

// collect takes all puts, and the deletes that may be believed.
func (f *follower) collect() {
	for _, s := range f.objects {
		isVouchedFor := len(s.changed) > 0 && f.vouchesFor(s)
		for key := range s.changed {
			e := edit{key: key, deleted: true}
			if kv := s.keys[key]; kv != nil {
				e = edit{key: key, value: kv.Value, revision: kv.ModRevision}
			} else if !isVouchedFor {
				continue
			}
			delete(s.changed, key)
			f.ready = append(f.ready, e)
			f.noteLinks(s, e)
		}
	}
}

// doubt gives the gravest one.
func (f *follower) doubt() *StaleError {
	for _, gravest := range []error{ErrIncomplete, ErrNoReflector, ErrBehind} {
		for _, w := range f.writers {
			if since, reason := w.doubt(); reason == gravest {
				return &StaleError{reason, w.prefixes[0], since}
			}
		}
	}
	return nil
}

func (f *follower) tellDoubt(stale *StaleError) {
	f.tell(update{revision: f.told.revision, stale: stale})
}

func (f *follower) tell(u update) {
	if u.stale != nil {
		noticed := time.Now()
		if f.told.revision == 0 {
			noticed = f.started
		}
		if f.told.stale != nil {
			u.stale.Since = f.told.stale.Since
		} else if u.stale.Since.IsZero() || u.stale.Since.After(noticed) {
			u.stale.Since = noticed
		}
	}
	switch asBefore := sameReason(f.told.stale, u.stale); {
	case asBefore && len(u.edits) == 0 && (f.told.revision > 0 || u.revision == 0):
		return
	case !asBefore && u.stale != nil:
		f.log.Warn("ksr: the view may be out of date", "err", u.stale)
	case !asBefore:
		f.log.Info("ksr: the view is current")
	}
	f.mailbox.post(u)
	f.told = update{revision: u.revision, stale: u.stale}
}
