package ksr

import (
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"example.com/ksr/internal/kinds"
	"example.com/ksr/ksrv1"
)

// A writer is a reflector whose keys are followed. It writes these scopes.
type writer struct {
	status, behind, heartbeat string
	scopes                    []*scope
}

// An access says which markers the etcd role covers. A role that was made for an earlier release covers fewer.
type access int

const (
	readsStatus access = iota
	readsBehind
	readsHeartbeat
)

func writersOf(scopes []scope) (writers []*writer) {
	named := map[writerName]*writer{}
	for i, each := range scopes {
		for _, name := range each.writers {
			if status := name.clusterPrefix + "status/"; named[name] == nil {
				named[name] = &writer{status + name.folder + "/", status + "behind/" + name.folder, status + "heartbeat/" + name.folder, nil}
				writers = append(writers, named[name])
			}
			named[name].scopes = append(named[name].scopes, &scopes[i])
		}
	}
	return writers
}

// markerRanges lists the ranges of each writer in the order in which the levels of access add them.
func (m *mirror) markerRanges(covered access) (ranges []keyRange) {
	for _, w := range m.writers {
		ranges = append(ranges, []keyRange{prefixRange(w.status), oneKey(w.behind), oneKey(w.heartbeat)}[:covered+1]...)
	}
	return ranges
}

func (w *writer) stale(reason error) *StaleError {
	return &StaleError{Err: reason, Prefix: w.scopes[0].keys.start}
}

// markers has the keys under status/, as etcd had them at one time. A deleted marker has version 0.
type markers map[string]*mvccpb.KeyValue

func markersOf(answers []*pb.RangeResponse) markers {
	m := markers{}
	for _, answer := range answers {
		for _, kv := range answer.Kvs {
			m[string(kv.Key)] = kv
		}
	}
	return m
}

// isComplete reports whether the writer's keys are complete. Only then does a missing key mean a deleted object.
func (m markers) isComplete(w *writer) bool {
	var marker ksrv1.Complete
	kv := m[w.status+"complete"]
	if kv == nil || kv.Version == 0 {
		return false
	}
	// A marker that cannot be decoded names no prefix, so it counts for every prefix.
	_ = kinds.Decode(kv.Value, &marker)
	return !slices.ContainsFunc(w.scopes, func(s *scope) bool { return !overlap(s.keys.start, marker.Prefix) })
}

// areConsistent reports whether the keys may be shown, which those of an atomic scope may not in the middle of a change
// or a repair.
func (m markers) areConsistent(writers []*writer) bool {
	return !slices.ContainsFunc(writers, func(w *writer) bool {
		isAtomic := slices.ContainsFunc(w.scopes, func(s *scope) bool { return s.isAtomic })
		updating := m[w.status+"updating"]
		return isAtomic && (!m.isComplete(w) || updating != nil && updating.Version > 0)
	})
}

// A term identifies one live marker. It is zero if no reflector is live.
type term struct{ lease, since, revision int64 }

func (m markers) live(w *writer) term {
	var marker ksrv1.Live
	if kv := m.leased(w.status+"live", &marker); kv != nil {
		return term{kv.Lease, marker.SinceUnixMs, kv.ModRevision}
	}
	return term{}
}

// heartbeat returns the heartbeat's revision, or 0 if there is none, and the time that it vouches for, if any.
func (m markers) heartbeat(w *writer) (revision int64, until time.Time) {
	var marker ksrv1.Heartbeat
	if kv := m.leased(w.heartbeat, &marker); kv != nil {
		return kv.ModRevision, timeOf(marker.CurrentUntilUnixMs)
	}
	return 0, until
}

// agree reports whether both sets of markers show the same terms of the same writers.
func (m markers) agree(other markers, writers []*writer) bool {
	return !slices.ContainsFunc(writers, func(w *writer) bool { return m.isComplete(w) != other.isComplete(w) || m.live(w) != other.live(w) })
}

// staleness returns the most serious reason for staleness that the markers show, or nil.
func (m markers) staleness(writers []*writer) *StaleError {
	var behind ksrv1.Behind
	if i := slices.IndexFunc(writers, func(w *writer) bool { return !m.isComplete(w) }); i >= 0 {
		return writers[i].stale(ErrIncomplete)
	} else if i := slices.IndexFunc(writers, func(w *writer) bool { return m.live(w) == term{} }); i >= 0 {
		return writers[i].stale(ErrNoReflector)
	} else if i := slices.IndexFunc(writers, func(w *writer) bool { return m.leased(w.behind, &behind) != nil }); i >= 0 {
		return &StaleError{ErrBehind, writers[i].scopes[0].keys.start, timeOf(behind.SinceUnixMs)}
	}
	return nil
}

// leased decodes a marker, or takes it for empty if that fails. One without a lease is a copy that would never expire,
// so it is ignored.
func (m markers) leased(key string, into proto.Message) *mvccpb.KeyValue {
	if kv := m[key]; kv != nil && kv.Lease != 0 {
		if kinds.Decode(kv.Value, into) != nil {
			proto.Reset(into)
		}
		return kv
	}
	return nil
}

func timeOf(unixMillis int64) time.Time {
	if unixMillis <= 0 {
		return time.Time{}
	}
	return time.UnixMilli(unixMillis)
}
