package ksr

import (
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"example.com/ksr/internal/memory"
)

// followMemory makes a store of the package ksrtest post its changes straight to the view's mailbox.
func (v *View) followMemory(store *memory.Store) {
	scopes := slices.Clone(v.scopes)
	for i := range scopes {
		// Without writers, the keys always count as complete.
		scopes[i].writers = nil
	}
	m := newMirror(scopes)
	// These changes wait while the cluster is stale.
	var waiting []*mvccpb.KeyValue
	store.AddReader(v.ctx, v.clusterPrefix(v.cluster), func(event memory.Event) {
		if waiting = append(waiting, event.Changes...); event.Stale != nil {
			v.mailbox.report(&StaleError{Err: event.Stale})
			return
		}
		for _, kv := range waiting {
			for _, p := range m.parts {
				if p.contains(string(kv.Key)) {
					m.apply(p, kv)
				}
			}
		}
		waiting = nil
		m.releaseDeletes()
		m.readFrom(event.Keys.Range, event.Revision)
		v.mailbox.post(update{m.takeEdits(), m.revision, nil, time.Now(), span{}}, time.Now().AddDate(1, 0, 0))
	})
}
