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

// errRestart asks for new watchers. It does not make the state stale.
var errRestart = errors.New("the watchers must be started again")

// A follower keeps mirrors equal to etcd, as docs/protocol.md describes, and posts their changes to the mailbox.
type follower struct {
	settings
	etcd    *clientv3.Client
	mailbox *mailbox
	scopes  []scope
	// writers are in the order of the scopes.
	writers []*writer
	named   map[writerName]*writer
	// objects has a mirror for each scope and each linked key range, indexed by the start of the range.
	objects map[string]*mirror

	// reload says why all keys must be read, or is none.
	reload cause
	// Since steadySince, the markers have not changed and the connection has not broken.
	steadySince time.Time
	// checkpoint has the facts that held at the last probe.
	checkpoint []fact
	// hasFailed says that the last attempt failed, so the next attempt must call waitForAdmission.
	hasFailed bool
	// admissionWaits counts how often etcd was too slow since the follower last watched or failed.
	admissionWaits int

	// ready has the edits for the next state, which wait until all its linked key ranges have been read.
	ready        []edit
	linksChanged bool
	started      time.Time
	reported     update
}

func newFollower(etcd *clientv3.Client, s settings, scopes []scope, m *mailbox) *follower {
	f := &follower{
		settings: s, etcd: etcd, mailbox: m, scopes: merge(scopes), reload: starting, started: time.Now(),
		named: map[writerName]*writer{}, objects: map[string]*mirror{},
	}
	for i, each := range f.scopes {
		f.objects[each.keys.start] = newMirror(each.keys, &f.scopes[i])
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
		if followed > resetBackoffAfter {
			failed = failures{}
		}
		switch {
		case ctx.Err() != nil:
			return
		case err == nil, errors.Is(err, errRestart):
		case errors.Is(err, errReplaced), errors.Is(err, rpctypes.ErrFutureRev):
			f.startOver(replaced)
		case errors.Is(err, rpctypes.ErrCompacted):
			f.startOver(missedUpdates)
		default:
			f.hasFailed, f.admissionWaits = true, 0
			f.distrustMarkers()
			f.reportStale(&StaleError{Err: fmt.Errorf("%w: %w", ErrDisconnected, f.explain(ctx, err))})
			sleep(ctx, failed.wait(err, f.etcd.ActiveConnection().GetState()))
		}
	}
}

// attempt reads all keys if a reload is pending, and otherwise watches them. It returns how long it watched, because
// time spent waiting does not show that etcd is healthy.
func (f *follower) attempt(ctx context.Context) (followed time.Duration, err error) {
	if f.reload != none || f.hasFailed {
		f.hasFailed = false
		if err := f.waitForAdmission(ctx); err != nil {
			return 0, err
		}
		if err := f.checkRole(ctx); err != nil {
			return 0, err
		}
	}
	if f.reload != none {
		return 0, f.load(ctx)
	}
	f.admissionWaits = 0
	began := time.Now()
	err = f.follow(ctx)
	return time.Since(began), err
}

// explain adds the details that an etcd error lacks: the permissions that are needed, or why connecting fails.
func (f *follower) explain(ctx context.Context, err error) error {
	if errors.Is(err, rpctypes.ErrPermissionDenied) {
		var needed []string
		for _, s := range f.scopes {
			if needed = append(needed, s.keys.start); s.links != nil {
				needed = append(needed, f.clusterPrefix(f.cluster)+"firewall/sets/")
			}
		}
		for _, w := range f.writers {
			needed = append(needed, w.status.start)
		}
		return fmt.Errorf("%w; the user's role must be able to read %q", err, needed)
	}
	if conn := f.etcd.ActiveConnection(); conn.GetState() == connectivity.TransientFailure {
		// clientv3's calls wait for a connection and then report only a timeout, so make a raw gRPC call to get the
		// cause.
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

func (f *follower) markers() (mirrors []*mirror) {
	for _, w := range f.writers {
		mirrors = append(mirrors, w.status)
		if w.canReadLag {
			mirrors = append(mirrors, w.lag)
		}
	}
	return mirrors
}

func (f *follower) mirrors() []*mirror { return slices.AppendSeq(f.markers(), maps.Values(f.objects)) }

// revision returns the highest revision that any mirror has reached.
func (f *follower) revision() (highest int64) {
	for _, m := range f.mirrors() {
		highest = max(highest, m.cursor)
	}
	return highest
}

func (f *follower) advance(revision int64) {
	for _, m := range f.mirrors() {
		m.cursor = max(m.cursor, revision)
	}
}

// trustsDeletes reports whether all the mirror's reflectors have a complete marker. Only then does a missing key mean a
// deleted object.
func (f *follower) trustsDeletes(m *mirror) bool {
	return !slices.ContainsFunc(m.scope.writers, func(name writerName) bool { return !f.named[name].isComplete() })
}

// trustTerms remembers the current terms. Call it only when the store is known not to have been replaced.
func (f *follower) trustTerms() {
	for _, w := range f.writers {
		term, _ := w.term()
		w.knownTerm = max(w.knownTerm, term)
	}
}

// settle delivers the state to the view. All mirrors must be at the same revision. watchers may be nil.
func (f *follower) settle(ctx context.Context, watchers *stream) error {
	revision := f.revision()
	for f.collect(); f.linksChanged; f.collect() {
		if err := f.followLinks(ctx, watchers, revision); err != nil {
			return err
		}
	}
	f.report(update{f.ready, revision, f.staleness()})
	f.ready = nil
	return nil
}

// collect moves all puts, and the deletes that can be trusted, to f.ready.
func (f *follower) collect() {
	for _, m := range f.objects {
		trustsDeletes := len(m.changed) > 0 && f.trustsDeletes(m)
		for key := range m.changed {
			e := edit{key: key, deleted: true}
			if kv := m.keys[key]; kv != nil {
				e = edit{key: key, value: kv.Value, revision: kv.ModRevision}
			} else if !trustsDeletes {
				continue
			}
			delete(m.changed, key)
			f.ready = append(f.ready, e)
			f.noteLinks(m, e)
		}
	}
}

// staleness returns the most serious reason for staleness that the markers show, or nil.
func (f *follower) staleness() *StaleError {
	for _, worst := range []error{ErrIncomplete, ErrNoReflector, ErrBehind} {
		for _, w := range f.writers {
			if since, reason := w.staleness(); reason == worst {
				return &StaleError{reason, w.prefixes[0], since}
			}
		}
	}
	return nil
}

func (f *follower) reportStale(stale *StaleError) {
	f.report(update{revision: f.reported.revision, stale: stale})
}

func (f *follower) report(u update) {
	if u.stale != nil {
		noticed := time.Now()
		if f.reported.revision == 0 {
			noticed = f.started
		}
		if f.reported.stale != nil {
			u.stale.Since = f.reported.stale.Since
		} else if u.stale.Since.IsZero() || u.stale.Since.After(noticed) {
			u.stale.Since = noticed
		}
	}
	switch asBefore := sameReason(f.reported.stale, u.stale); {
	case asBefore && len(u.edits) == 0 && (f.reported.revision > 0 || u.revision == 0):
		return
	case !asBefore && u.stale != nil:
		f.log.Warn("ksr: the view may be out of date", "err", u.stale)
	case !asBefore:
		f.log.Info("ksr: the view is current")
	}
	f.mailbox.post(u)
	f.reported = update{revision: u.revision, stale: u.stale}
}
