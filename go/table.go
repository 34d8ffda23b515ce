package ksr

import (
	"slices"

	"example.com/ksr/internal/cow"
)

type anyTable interface {
	apply([]edit, *Batch)
	snapshot() anyTable
}

// A table holds the decoded values of one type.
type table[T any] struct {
	ranges []keyRange
	// Removing base from the start of a key leaves the value's name.
	base   string
	decode func(name string, value []byte) (T, error)
	equal  func(a, b T) bool
	values cow.Map[string, T]
	epoch  cow.Epoch
}

func (t *table[T]) snapshot() anyTable {
	frozen := *t
	t.epoch++
	return &frozen
}

func (t *table[T]) apply(edits []edit, batch *Batch) {
	var changes []Change[T]
	for _, e := range edits {
		if !slices.ContainsFunc(t.ranges, func(r keyRange) bool { return r.contains(e.key) }) {
			continue
		}
		name := e.key[len(t.base):]
		old, existed := t.values.Lookup(name)
		if e.deleted {
			if existed {
				t.values.Delete(t.epoch, name)
				changes = append(changes, Change[T]{Key: name, Old: old})
			}
			continue
		}
		value, err := t.decode(name, e.value)
		if err != nil {
			batch.Undecodable = append(batch.Undecodable, &DecodeError{e.key, err})
			continue
		}
		// A repair or a change of encoding rewrites a value without changing the object.
		if !existed || !t.equal(old, value) {
			t.values.Set(t.epoch, name, value)
			changes = append(changes, Change[T]{name, old, value})
		}
	}
	if changes != nil {
		batch.changes = append(batch.changes, changes)
	}
}

// find returns the first item of type T, or T's zero value if there is no such item.
func find[T, E any](items []E) (found T) {
	for _, item := range items {
		if found, ok := any(item).(T); ok {
			return found
		}
	}
	return found
}
