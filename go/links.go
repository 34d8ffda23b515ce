package ksr

import (
	"context"
	"slices"
)

// noteLinks records which key ranges a delivered edit names. A key whose delete is held back therefore keeps its links.
func (f *follower) noteLinks(m *mirror, e edit) {
	var named []string
	if m.scope.links != nil && !e.deleted {
		named = m.scope.links(e.key, e.value)
	}
	f.linksChanged = f.linksChanged || !slices.Equal(named, m.links[e.key])
	if len(named) == 0 {
		delete(m.links, e.key)
	} else {
		m.links[e.key] = named
	}
}

// followLinks reads the newly linked key ranges at the state's own revision. Once no range is missing, it drops the
// ranges that no value names.
func (f *follower) followLinks(ctx context.Context, watchers *stream, revision int64) error {
	var queue, missing []*mirror
	wanted := map[string]bool{}
	for _, each := range f.scopes {
		queue, wanted[each.keys.start] = append(queue, f.objects[each.keys.start]), true
	}
	for ; len(queue) > 0; queue = queue[1:] {
		for _, named := range queue[0].links {
			for _, prefix := range named {
				if m := f.objects[prefix]; m != nil && !wanted[prefix] {
					queue = append(queue, m)
				} else if !wanted[prefix] {
					missing = append(missing, newMirror(prefixRange(prefix), queue[0].scope))
				}
				wanted[prefix] = true
			}
		}
	}

	found, _, err := read(ctx, f.etcd, missing, revision)
	if err != nil {
		return err
	}
	for i, m := range missing {
		m.replace(found[i], revision)
		f.objects[m.start] = m
		if watchers != nil {
			watchers.add(m)
		}
	}
	if f.linksChanged = len(missing) > 0; f.linksChanged {
		return nil
	}

	for start, m := range f.objects {
		if !wanted[start] {
			delete(f.objects, start)
			m.replace(nil, revision)
			for key := range m.changed {
				f.ready = append(f.ready, edit{key: key, deleted: true})
			}
		}
	}
	if watchers != nil {
		watchers.keepOnly(func(m *mirror) bool { return m.scope == nil || wanted[m.start] })
	}
	return nil
}
