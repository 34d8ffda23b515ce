package ksr

import (
	"time"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/ksrv1"
)

// A writer is a reflector, as its markers show it.
type writer struct {
	status *span
	// lag is not followed if the etcd role does not cover it.
	lag    *span
	seeLag bool
	// prefixes is where the view takes it to write.
	prefixes []string
	// knownTerm is the latest term that was seen in a store that could be trusted.
	knownTerm int64
	// seenAtWork says that a watch has shown it write a marker, so the markers are no copy from a backup.
	seenAtWork bool
}

func newWriter(name writerName) *writer {
	return &writer{
		status: newSpan(prefixRange(name.home+"status/"+name.folder+"/"), nil),
		lag:    newSpan(oneKey(name.home+"status/behind/"+name.folder), nil),
	}
}

func (w *writer) isComplete() bool {
	kv := w.status.keys[w.status.start+"complete"]
	if kv == nil {
		return false
	}
	var marker ksrv1.Complete
	// One that cannot be decoded names no prefix, and still counts.
	_ = decode(kv.Value, &marker)
	for _, prefix := range w.prefixes {
		if !overlap(prefix, marker.Prefix) {
			return false
		}
	}
	return true
}

// term gives when the live reflector's term began, and whether there is one.
func (w *writer) term() (int64, bool) {
	var marker ksrv1.Live
	isLive := leased(w.status, w.status.start+"live", &marker)
	return marker.SinceUnixMs, isLive
}

// doubt gives nil if its keys are current. The time is zero unless the markers say it.
func (w *writer) doubt() (since time.Time, reason error) {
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

// leased decodes a marker. Without a lease it is a copy, which would never go.
func leased(s *span, key string, into proto.Message) bool {
	kv := s.keys[key]
	return kv != nil && kv.Lease != 0 && decode(kv.Value, into) == nil
}
