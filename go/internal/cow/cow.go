// Package cow has a copy-on-write hash map. A copy of one shares all its entries, and a lookup costs little more than one
// in a built-in map.
package cow

import (
	"hash/maphash"
	"iter"
	"maps"
	"slices"
)

// A write after a copy clones one shard and the list of shards. The shards are split when their mean size passes this.
const shardSize = 128

var seed = maphash.MakeSeed()

// An Epoch is the time between two copies. The owner of a map passes the current one to each write, and increments it
// when it makes a copy. A write changes in place only what was made in the same epoch. A copy must not be written to.
type Epoch uint64

// A Map is empty and ready as its zero value. Assignment makes a copy.
type Map[K comparable, V any] struct {
	// The number of shards is a power of two.
	shards []shard[K, V]
	epoch  Epoch
	size   int
}

type shard[K comparable, V any] struct {
	entries map[K]V
	epoch   Epoch
}

// Len returns the number of entries.
func (m Map[K, V]) Len() int { return m.size }

// Lookup returns a key's value, and whether the map has the key.
func (m Map[K, V]) Lookup(key K) (value V, ok bool) {
	if m.size > 0 {
		value, ok = m.shards[m.shardOf(key)].entries[key]
	}
	return value, ok
}

// Get returns a key's value, or the zero value.
func (m Map[K, V]) Get(key K) V {
	value, _ := m.Lookup(key)
	return value
}

// All returns the entries in no particular order.
func (m *Map[K, V]) All() iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		for _, each := range m.shards {
			for key, value := range each.entries {
				if !yield(key, value) {
					return
				}
			}
		}
	}
}

// Keys returns the keys in no particular order.
func (m Map[K, V]) Keys() iter.Seq[K] {
	return func(yield func(K) bool) { m.All()(func(key K, _ V) bool { return yield(key) }) }
}

// Values returns the values in no particular order.
func (m Map[K, V]) Values() iter.Seq[V] {
	return func(yield func(V) bool) { m.All()(func(_ K, value V) bool { return yield(value) }) }
}

// Set adds or replaces an entry.
func (m *Map[K, V]) Set(now Epoch, key K, value V) {
	if m.size >= len(m.shards)*shardSize {
		m.split(now)
	}
	entries := m.own(now, key)
	before := len(entries)
	entries[key] = value
	m.size += len(entries) - before
}

// Delete removes an entry, if it is there.
func (m *Map[K, V]) Delete(now Epoch, key K) {
	if _, ok := m.Lookup(key); ok {
		delete(m.own(now, key), key)
		m.size--
	}
}

// Update changes the inner map under a key, and keeps that map only while it has entries.
func Update[K, L comparable, V any](outer *Map[K, Map[L, V]], now Epoch, key K, change func(inner *Map[L, V])) {
	inner := outer.Get(key)
	if change(&inner); inner.size == 0 {
		outer.Delete(now, key)
	} else {
		outer.Set(now, key, inner)
	}
}

func (m Map[K, V]) shardOf(key K) int {
	if len(m.shards) == 1 {
		return 0
	}
	return int(maphash.Comparable(seed, key) & uint64(len(m.shards)-1))
}

// own returns the entries of a key's shard, which no copy shares.
func (m *Map[K, V]) own(now Epoch, key K) map[K]V {
	if m.epoch != now {
		m.shards, m.epoch = slices.Clone(m.shards), now
	}
	owned := &m.shards[m.shardOf(key)]
	if owned.epoch != now {
		*owned = shard[K, V]{maps.Clone(owned.entries), now}
	}
	return owned.entries
}

func (m *Map[K, V]) split(now Epoch) {
	larger := Map[K, V]{make([]shard[K, V], max(1, 2*len(m.shards))), now, m.size}
	for i := range larger.shards {
		larger.shards[i] = shard[K, V]{map[K]V{}, now}
	}
	for key, value := range m.All() {
		larger.shards[larger.shardOf(key)].entries[key] = value
	}
	*m = larger
}
