package ksr

import (
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A mirror tracks which keys etcd holds in the followed key ranges, and collects the changes for the view.
type mirror struct {
	scopes  []scope
	writers []*writer
	// The markers and the keys are those of this revision. It is 0 until the first read.
	revision int64
	markers  markers
	// viaProxy says that the last changes came through etcd's gRPC proxy.
	viaProxy bool
	// parts has each scope and each linked key range that has been read, by the start of the range.
	parts        map[string]*part
	edits        map[string]edit
	linksChanged bool
	// These nodes have yet to be checked. Each has the key ranges that are its own.
	uncheckedNodes map[string][]keyRange
}

type part struct {
	keyRange
	scope *scope
	// keys has the revision at which each key was last written. The view still has the keys in held, and etcd does not.
	keys, held map[string]int64
	// links has the prefixes that each of the view's values names.
	links map[string][]string
}

func newMirror(scopes []scope) *mirror {
	m := &mirror{scopes: merge(scopes), parts: map[string]*part{}, edits: map[string]edit{}, uncheckedNodes: map[string][]keyRange{}}
	for _, each := range scopes {
		if each.node != "" {
			m.uncheckedNodes[each.node] = append(m.uncheckedNodes[each.node], each.keys)
		}
	}
	m.writers = writersOf(m.scopes)
	for i, each := range m.scopes {
		m.parts[each.keys.start] = newPart(each.keys, &m.scopes[i])
	}
	return m
}

func newPart(keys keyRange, s *scope) *part {
	return &part{keys, s, map[string]int64{}, map[string]int64{}, map[string][]string{}}
}

func (m *mirror) apply(p *part, kv *mvccpb.KeyValue) {
	key := string(kv.Key)
	if kv.Version > 0 {
		p.keys[key] = kv.ModRevision
		delete(p.held, key)
		m.emit(p, edit{key: key, value: kv.Value, revision: kv.ModRevision})
	} else if revision, existed := p.keys[key]; existed {
		p.held[key] = revision
		delete(p.keys, key)
	}
}

// replace sets a part's keys. Another store may have a different value at the same revision, so each counts as changed.
func (m *mirror) replace(p *part, kvs []*mvccpb.KeyValue) {
	m.parts[p.start] = p
	maps.Copy(p.held, p.keys)
	clear(p.keys)
	for _, kv := range kvs {
		m.apply(p, kv)
	}
}

func (m *mirror) emit(p *part, e edit) {
	var named []string
	if p.scope.links != nil && !e.deleted {
		named = p.scope.links(e.key, e.value)
	}
	m.edits[e.key], m.linksChanged = e, m.linksChanged || !slices.Equal(named, p.links[e.key])
	if delete(p.links, e.key); len(named) > 0 {
		p.links[e.key] = named
	}
}

// releaseDeletes passes on the deletes in the scopes whose writers all have complete keys.
func (m *mirror) releaseDeletes() {
	for _, p := range m.parts {
		isIncomplete := func(w *writer) bool { return slices.Contains(w.scopes, p.scope) && !m.markers.isComplete(w) }
		if len(p.held) > 0 && !slices.ContainsFunc(m.writers, isIncomplete) {
			m.release(p)
		}
	}
}

func (m *mirror) release(p *part) {
	for key := range p.held {
		m.emit(p, edit{key: key, deleted: true})
	}
	clear(p.held)
}

// links returns the linked key ranges that have not been read, and the starts of all ranges that are wanted.
func (m *mirror) links() (missing []*part, wanted map[string]bool) {
	var queue []*part
	wanted = map[string]bool{}
	for _, each := range m.scopes {
		queue, wanted[each.keys.start] = append(queue, m.parts[each.keys.start]), true
	}
	for ; len(queue) > 0; queue = queue[1:] {
		for _, named := range queue[0].links {
			for _, prefix := range named {
				if p := m.parts[prefix]; p != nil && !wanted[prefix] {
					queue = append(queue, p)
				} else if !wanted[prefix] {
					missing = append(missing, newPart(prefixRange(prefix), queue[0].scope))
				}
				wanted[prefix] = true
			}
		}
	}
	return missing, wanted
}

// keepOnly drops the other key ranges, with their keys.
func (m *mirror) keepOnly(wanted map[string]bool) {
	for start, p := range m.parts {
		if !wanted[start] {
			m.replace(p, nil)
			m.release(p)
			delete(m.parts, start)
		}
	}
	m.linksChanged = false
}

func (m *mirror) sortedParts() (parts []*part) {
	for _, start := range slices.Sorted(maps.Keys(m.parts)) {
		parts = append(parts, m.parts[start])
	}
	return parts
}

func rangesOfParts(parts []*part) (ranges []keyRange) {
	for _, p := range parts {
		ranges = append(ranges, p.keyRange)
	}
	return ranges
}

// newest returns the key that was written last, with its revision. If there is no key, the revision is 0.
func (m *mirror) newest() (newest string, highest int64) {
	newest = m.scopes[0].keys.start
	for _, p := range m.parts {
		for key, revision := range p.keys {
			if revision > highest {
				newest, highest = key, revision
			}
		}
	}
	return newest, highest
}

func (m *mirror) keyCount() (count int) {
	for _, p := range m.parts {
		count += len(p.keys)
	}
	return count
}

// hasEmptiedPart reports whether a key range has lost its last key, and the view does not know yet.
func (m *mirror) hasEmptiedPart() bool {
	return slices.ContainsFunc(m.sortedParts(), func(p *part) bool { return len(p.keys) == 0 && len(p.held) > 0 })
}

// readFrom brings the mirror to a revision whose keys are in memory. It reads the key ranges that it has not read yet.
func (m *mirror) readFrom(read func(start, end string) []*mvccpb.KeyValue, revision int64) {
	var unread []*part
	if m.revision == 0 {
		unread = m.sortedParts()
	}
	for len(unread) > 0 || m.linksChanged {
		for _, p := range unread {
			m.replace(p, read(p.start, p.end))
		}
		var wanted map[string]bool
		if unread, wanted = m.links(); len(unread) == 0 {
			m.keepOnly(wanted)
		}
	}
	m.revision = revision
}

func (m *mirror) takeEdits() []edit {
	edits := slices.Collect(maps.Values(m.edits))
	m.edits = map[string]edit{}
	return edits
}
