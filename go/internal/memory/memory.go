// Package memory holds keys in memory, and passes each change to its readers before the write returns. It joins the
// package ksrtest, which writes, to the package ksr, which reads.
package memory

import (
	"context"
	"maps"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Keys has each key's latest version.
type Keys map[string]*mvccpb.KeyValue

// Range returns the keys from start up to end, in no particular order.
func (k Keys) Range(start, end string) (found []*mvccpb.KeyValue) {
	for key, kv := range k {
		if start <= key && key < end {
			found = append(found, kv)
		}
	}
	return found
}

// An Event tells a reader about a write, or about its cluster's staleness. A deleted key has version 0.
type Event struct {
	Changes  []*mvccpb.KeyValue
	Revision int64
	Stale    error
	// The reader may use Keys only until it returns.
	Keys Keys
}

// A Store is ready as its zero value.
type Store struct {
	mu       sync.Mutex
	keys     Keys
	revision int64
	// stale is indexed by the cluster's prefix.
	stale   map[string]error
	readers []reader
}

type reader struct {
	ctx           context.Context
	clusterPrefix string
	notify        func(Event)
}

type contextKey struct{}

// Client returns an etcd client that has no connection, and for which [Of] returns the store.
func (s *Store) Client(ctx context.Context) *clientv3.Client {
	return clientv3.NewCtxClient(context.WithValue(ctx, contextKey{}, s))
}

// Of returns the store that a client stands for, or nil.
func Of(etcd *clientv3.Client) *Store {
	if etcd == nil || etcd.Ctx() == nil {
		return nil
	}
	store, _ := etcd.Ctx().Value(contextKey{}).(*Store)
	return store
}

// AddReader calls notify at once, and then after each write until ctx ends.
func (s *Store) AddReader(ctx context.Context, clusterPrefix string, notify func(Event)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readers = append(s.readers, reader{ctx, clusterPrefix, notify})
	s.commit(nil)
}

// Get returns a key's value, or nil.
func (s *Store) Get(key string) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	if kv := s.keys[key]; kv != nil {
		return kv.Value
	}
	return nil
}

// SortedKeys returns the names of all keys.
func (s *Store) SortedKeys() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.keys))
}

// Write sets all the values at one revision. A nil value deletes its key.
func (s *Store) Write(values map[string][]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.commit(values)
}

// SetStale sets the reason why a cluster is stale, or with nil makes the cluster current.
func (s *Store) SetStale(clusterPrefix string, reason error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stale == nil {
		s.stale = map[string]error{}
	}
	s.stale[clusterPrefix] = reason
	s.commit(nil)
}

func (s *Store) commit(values map[string][]byte) {
	if s.keys == nil {
		s.keys = Keys{}
	}
	s.revision++
	var changes []*mvccpb.KeyValue
	for key, value := range values {
		kv := &mvccpb.KeyValue{Key: []byte(key), Value: slices.Clone(value), ModRevision: s.revision}
		if value == nil {
			delete(s.keys, key)
		} else {
			kv.Version = 1
			s.keys[key] = kv
		}
		changes = append(changes, kv)
	}
	s.readers = slices.DeleteFunc(s.readers, func(r reader) bool { return r.ctx.Err() != nil })
	for _, r := range s.readers {
		r.notify(Event{changes, s.revision, s.stale[r.clusterPrefix], s.keys})
	}
}
