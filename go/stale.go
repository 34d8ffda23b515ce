package ksr

import (
	"errors"
	"fmt"
	"time"
)

// These are the reasons why a view may be out of date. Test for them with [errors.Is].
var (
	// ErrDisconnected means that etcd is unreachable or silent, or refuses the requests. etcd's own error is wrapped
	// with it.
	ErrDisconnected = errors.New("not following etcd")
	// ErrIncomplete means that the store is being filled or repaired, or that no reflector writes one of the kinds.
	// Deletes are held back meanwhile.
	ErrIncomplete = errors.New("the store is not complete")
	// ErrNoReflector means that the store was complete, but no reflector is keeping it current.
	ErrNoReflector = errors.New("no reflector is following the cluster")
	// ErrBehind means that a change has waited for more than a second, or that the view's etcd member is slow, or that
	// the view is still catching up.
	ErrBehind = errors.New("behind the cluster")
	// ErrUnknownCluster means that etcd has no keys of this cluster. The error's text lists the clusters that etcd has.
	ErrUnknownCluster = errors.New("etcd has no such cluster")
	// ErrSaved means that the state comes from the view's file. [StaleError.Since] is when it was last current, or
	// the Unix epoch if it never was.
	ErrSaved = errors.New("the state comes from a file")
)

// A StaleError says why a view is not current, and since when.
type StaleError struct {
	Err error
	// The reason applies to the keys under Prefix. An empty Prefix means that it applies to the whole view.
	Prefix string
	Since  time.Time
}

func (e *StaleError) Error() string {
	if e.Prefix == "" {
		return e.Err.Error()
	}
	return fmt.Sprintf("%v, for %s", e.Err, e.Prefix)
}

func (e *StaleError) Unwrap() error { return e.Err }

// A DecodeError reports a value that could not be decoded.
type DecodeError struct {
	// Key is the whole key in etcd.
	Key string
	Err error
}

func (e *DecodeError) Error() string { return fmt.Sprintf("cannot decode %q: %v", e.Key, e.Err) }

func (e *DecodeError) Unwrap() error { return e.Err }

func sameReason(a, b *StaleError) bool {
	return a == b || a != nil && b != nil && a.Error() == b.Error()
}
