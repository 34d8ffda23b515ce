package ksr

import (
	"iter"
	"maps"
	"path"
	"reflect"
	"slices"

	"example.com/ksr/ksrv1"
)

// Backends gives, for one node, every front end of every service with the back ends that kube-proxy would use.
// It has no I/O. Give it every batch of a view that has [ForBackends].
type Backends struct {
	place    place
	services map[string]*ksrv1.Service
	// slices are by their service, and then by their own name.
	slices    map[string]map[string]*ksrv1.EndpointSlice
	frontends map[string][]*Frontend
}

// NewBackends starts with no services.
func NewBackends(node string) *Backends {
	return &Backends{
		place{node: node}, map[string]*ksrv1.Service{}, map[string]map[string]*ksrv1.EndpointSlice{}, map[string][]*Frontend{},
	}
}

// Apply gives the front ends that a batch changes, removals first. A change's key is the service. Only the
// services that the batch touches are worked out again.
func (b *Backends) Apply(batch *Batch) []Change[*Frontend] {
	touched := map[string]bool{}
	for _, change := range Changes[*ksrv1.Service](batch) {
		if touched[change.Key] = true; change.New == nil {
			delete(b.services, change.Key)
		} else {
			b.services[change.Key] = change.New
		}
	}
	// A slice can pass from one service to another.
	for _, change := range Changes[*ksrv1.EndpointSlice](batch) {
		namespace := path.Dir(change.Key) + "/"
		if change.Old != nil {
			touched[namespace+change.Old.Service] = true
			deleteNested(b.slices, namespace+change.Old.Service, change.Key)
		}
		if change.New != nil {
			touched[namespace+change.New.Service] = true
			setNested(b.slices, namespace+change.New.Service, change.Key, change.New)
		}
	}
	for _, change := range Changes[*ksrv1.Node](batch) {
		zone := change.New.GetMetadata().GetLabels()["topology.kubernetes.io/zone"]
		if change.Key == b.place.node && zone != b.place.zone {
			b.place.zone = zone
			for name := range b.services {
				touched[name] = true
			}
		}
	}

	var removals, others []Change[*Frontend]
	for _, name := range slices.Sorted(maps.Keys(touched)) {
		var ordered []*ksrv1.EndpointSlice
		for _, slice := range slices.Sorted(maps.Keys(b.slices[name])) {
			ordered = append(ordered, b.slices[name][slice])
		}
		before, now := b.frontends[name], b.place.frontends(name, b.services[name], ordered)
		unmatched := map[identity]*Frontend{}
		for _, old := range before {
			unmatched[old.identity()] = old
		}
		for _, each := range now {
			if old := unmatched[each.identity()]; !reflect.DeepEqual(old, each) {
				others = append(others, Change[*Frontend]{name, old, each})
			}
			delete(unmatched, each.identity())
		}
		for _, old := range before {
			if unmatched[old.identity()] != nil {
				removals = append(removals, Change[*Frontend]{Key: name, Old: old})
			}
		}
		if b.frontends[name] = now; len(now) == 0 {
			delete(b.frontends, name)
		}
	}
	return append(removals, others...)
}

// All gives every front end, by service.
func (b *Backends) All() iter.Seq[*Frontend] {
	return func(yield func(*Frontend) bool) {
		for _, name := range slices.Sorted(maps.Keys(b.frontends)) {
			for _, each := range b.frontends[name] {
				if !yield(each) {
					return
				}
			}
		}
	}
}

// OfService gives the front ends of "namespace/name".
func (b *Backends) OfService(name string) []*Frontend { return b.frontends[name] }

func setNested[V any](all map[string]map[string]V, outer, inner string, value V) {
	if all[outer] == nil {
		all[outer] = map[string]V{}
	}
	all[outer][inner] = value
}

func deleteNested[V any](all map[string]map[string]V, outer, inner string) {
	if delete(all[outer], inner); len(all[outer]) == 0 {
		delete(all, outer)
	}
}
