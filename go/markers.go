package ksr

import (
	"time"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/ksrv1"
)

// A writer holds what the markers say about one reflector.
type writer struct {
	status *mirror
	// lag mirrors the behind marker. It is followed only if the etcd role covers that key.
	lag        *mirror
	canReadLag bool
	// The view expects this reflector to write under these prefixes.
	prefixes []string
	// knownTerm is the latest term that was seen in a trusted store.
	knownTerm int64
	// seenWriting says that the watch has delivered a put of a marker, so the markers cannot come from a backup.
	seenWriting bool
}

func newWriter(name writerName) *writer {
	return &writer{
		status: newMirror(prefixRange(name.clusterPrefix+"status/"+name.folder+"/"), nil),
		lag:    newMirror(oneKey(name.clusterPrefix+"status/behind/"+name.folder), nil),
	}
}

func (w *writer) isComplete() bool {
	kv := w.status.keys[w.status.start+"complete"]
	if kv == nil {
		return false
	}
	var marker ksrv1.Complete
	// A marker that cannot be decoded names no prefix, so it counts for every prefix.
	_ = decode(kv.Value, &marker)
	for _, prefix := range w.prefixes {
		if !overlap(prefix, marker.Prefix) {
			return false
		}
	}
	return true
}

// term returns when the live reflector's term began, and whether a reflector is live.
func (w *writer) term() (int64, bool) {
	var marker ksrv1.Live
	isLive := leased(w.status, w.status.start+"live", &marker)
	return marker.SinceUnixMs, isLive
}

// staleness returns a nil reason if the writer's keys are current. The time is zero unless a behind marker states it.
func (w *writer) staleness() (since time.Time, reason error) {
	var behind ksrv1.Behind
	if _, isLive := w.term(); !w.isComplete() {
		return since, ErrIncomplete
	} else if !isLive {
		return since, ErrNoReflector
	} else if leased(w.lag, w.lag.start, &behind) {
		return time.UnixMilli(behind.SinceUnixMs), ErrBehind
	}
	return since, nil
}

// leased decodes a marker and reports whether it is valid. A marker without a lease is a copy that would never expire,
// so it is ignored.
func leased(m *mirror, key string, into proto.Message) bool {
	kv := m.keys[key]
	return kv != nil && kv.Lease != 0 && decode(kv.Value, into) == nil
}
