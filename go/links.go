package ksr

import (
	"context"
	"slices"
)

// noteLinks goes by what is passed on, so a key whose delete is held back keeps its links.
func (f *follower) noteLinks(s *span, e edit) {
	var named []string
	if s.scope.links != nil && !e.deleted {
		named = s.scope.links(e.key, e.value)
	}
	f.linksChanged = f.linksChanged || !slices.Equal(named, s.links[e.key])
	if len(named) == 0 {
		delete(s.links, e.key)
	} else {
		s.links[e.key] = named
	}
}

// followLinks reads the spans that are newly named, at the state's own revision. Once there are none, it drops
// those that nothing names.
func (f *follower) followLinks(ctx context.Context, watchers *stream, revision int64) error {
	var queue, missing []*span
	wanted := map[string]bool{}
	for _, each := range f.scopes {
		queue, wanted[each.keys.start] = append(queue, f.objects[each.keys.start]), true
	}
	for ; len(queue) > 0; queue = queue[1:] {
		for _, named := range queue[0].links {
			for _, prefix := range named {
				if s := f.objects[prefix]; s != nil && !wanted[prefix] {
					queue = append(queue, s)
				} else if !wanted[prefix] {
					missing = append(missing, newSpan(prefixRange(prefix), queue[0].scope))
				}
				wanted[prefix] = true
			}
		}
	}

	found, _, err := read(ctx, f.etcd, missing, revision)
	if err != nil {
		return err
	}
	for i, s := range missing {
		s.replace(found[i], revision)
		f.objects[s.start] = s
		if watchers != nil {
			watchers.add(s)
		}
	}
	if f.linksChanged = len(missing) > 0; f.linksChanged {
		return nil
	}

	for start, s := range f.objects {
		if !wanted[start] {
			delete(f.objects, start)
			s.replace(nil, revision)
			for key := range s.changed {
				f.ready = append(f.ready, edit{key: key, deleted: true})
			}
		}
	}
	if watchers != nil {
		watchers.keepOnly(func(s *span) bool { return s.scope == nil || wanted[s.start] })
	}
	return nil
}
