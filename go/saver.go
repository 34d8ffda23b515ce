package ksr

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/internal/cow"
	"example.com/ksr/internal/saved"
)

const (
	shortestPause, longestPause = time.Second, 30 * time.Second
	// A large state is saved less often, which bounds the wear on the disk.
	pausePerMiB       = 4 * time.Second
	pauseAfterFailure = 5 * time.Second
	// A state that does not change is saved this often, so that the file's age and revision stay recent.
	refreshEvery = time.Minute
)

// A saver saves each state of a mirror in the view's file, at a limited rate.
type saver struct {
	file stateFile
	log  *slog.Logger
	// These hold a signal while a save is due, and while the view is disconnected.
	due, disconnected chan struct{}

	mu sync.Mutex
	// latest lacks the keys, which are in a map that is cheap to copy.
	latest  *saved.State
	keys    cow.Map[string, *saved.KeyValue]
	epoch   cow.Epoch
	lastDue time.Time
}

// openSaver also fills the mirror from the file, if the file has a state of the mirror's scopes, and returns that state.
func openSaver(path string, m *mirror, log *slog.Logger) (*saver, *update, error) {
	file, err := openStateFile(path)
	if err != nil {
		return nil, nil, err
	}
	s := &saver{file: file, log: log, due: make(chan struct{}, 1), disconnected: make(chan struct{}, 1)}
	s.latest = &saved.State{Scope: describeScope(m)}
	found, err := file.read(s.latest.Scope)
	if err != nil {
		log.Warn("ksr: the state file is ignored", "file", path, "err", err, "now", file.setAside())
	}
	if found == nil {
		return s, nil, nil
	}
	// The clock may have been set back since the save.
	s.latest.LastCurrentUnixMs = min(found.LastCurrentUnixMs, time.Now().UnixMilli())
	s.latest.CurrentUntilUnixMs = found.CurrentUntilUnixMs
	restore(found, m)
	since := time.UnixMilli(s.latest.LastCurrentUnixMs)
	reason := fmt.Errorf("%w, and was last current %.0f s before the start", ErrSaved, time.Since(since).Seconds())
	if found.LastCurrentUnixMs == 0 {
		reason = fmt.Errorf("%w, and was never current", ErrSaved)
	}
	restored := &update{m.takeEdits(), m.revision, &StaleError{Err: reason, Since: since}, timeOf(found.CurrentUntilUnixMs), span{}}
	s.apply(restored.edits)
	return s, restored, nil
}

// record takes in the state that the mirror is about to deliver.
func (s *saver) record(u update, m *mirror) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.apply(u.edits)
	s.latest.Revision = u.revision
	s.latest.ViaProxy = m.viaProxy
	s.latest.Markers = nil
	for _, kv := range m.markers {
		if kv.Version > 0 {
			s.latest.Markers = append(s.latest.Markers, &saved.KeyValue{Key: kv.Key, Value: kv.Value, ModRevision: kv.ModRevision, Lease: kv.Lease})
		}
	}
	if !u.currentUntil.IsZero() {
		s.latest.CurrentUntilUnixMs = u.currentUntil.UnixMilli()
	}
	gainsAnAge := u.stale == nil && s.latest.LastCurrentUnixMs == 0
	if u.stale == nil {
		s.latest.LastCurrentUnixMs = time.Now().UnixMilli()
	}
	if len(u.edits) > 0 || gainsAnAge || time.Since(s.lastDue) >= refreshEvery {
		s.lastDue = time.Now()
		raise(s.due)
	}
	lower(s.disconnected)
}

func (s *saver) apply(edits []edit) {
	for _, e := range edits {
		if e.deleted {
			s.keys.Delete(s.epoch, e.key)
		} else {
			s.keys.Set(s.epoch, e.key, &saved.KeyValue{Key: []byte(e.key), Value: e.value, ModRevision: e.revision})
		}
	}
}

// hurry shortens the pause before the next save, because the file matters most while etcd is gone.
func (s *saver) hurry() { raise(s.disconnected) }

func (s *saver) run(ctx context.Context) {
	for hasFailed := false; ctx.Err() == nil; {
		select {
		case <-ctx.Done():
			return
		case <-s.due:
		}
		size, err := s.file.write(s.state())
		if err != nil && !hasFailed {
			s.log.Warn("ksr: cannot save the state", "file", string(s.file), "err", err)
		}
		if hasFailed = err != nil; hasFailed {
			raise(s.due)
			sleep(ctx, pauseAfterFailure)
			continue
		}
		sleep(ctx, shortestPause)
		select {
		case <-ctx.Done():
		case <-s.disconnected:
		case <-time.After(min(pausePerMiB/(1<<20)*time.Duration(size), longestPause-shortestPause)):
		}
	}
}

func (s *saver) state() *saved.State {
	s.mu.Lock()
	state, keys := proto.CloneOf(s.latest), s.keys
	s.epoch++
	lower(s.due)
	s.mu.Unlock()
	state.Keys = slices.SortedFunc(keys.Values(), func(a, b *saved.KeyValue) int { return bytes.Compare(a.Key, b.Key) })
	return state
}
