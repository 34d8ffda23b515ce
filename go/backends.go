package ksr

import (
	"iter"
	"maps"
	"path"
	"reflect"
	"slices"

	"example.com/ksr/internal/cow"
	"example.com/ksr/ksrv1"
)

// Backends holds every front end of every service, with the back ends that kube-proxy would use on one node. It does no
// I/O. Pass it every batch of a view that was started with [ForBackends].
type Backends struct {
	localNode *localNode
	services  map[string]*ksrv1.Service
	// slices is indexed by the service, and then by the slice's own name.
	slices    map[string]map[string]*ksrv1.EndpointSlice
	frontends cow.Map[string, []*Frontend]
	epoch     cow.Epoch
}

// A BackendsSnapshot holds the front ends of a [Backends] for other goroutines. It never changes, and is cheap to take.
type BackendsSnapshot struct{ frontends cow.Map[string, []*Frontend] }

// NewBackends returns a Backends for the node, with no services yet.
func NewBackends(node string) *Backends {
	b := NewBackendsWithoutNode()
	b.localNode = &localNode{node: node}
	return b
}

// NewBackendsWithoutNode returns a Backends for a client outside the cluster, to which topology hints and the traffic
// policy Local do not apply. The view needs only services and endpoint slices.
func NewBackendsWithoutNode() *Backends {
	return &Backends{services: map[string]*ksrv1.Service{}, slices: map[string]map[string]*ksrv1.EndpointSlice{}}
}

// Apply returns the front ends that a batch changes, with the removals first. The key of each change names the service.
// Only the services that the batch touches are computed again.
func (b *Backends) Apply(batch *Batch) []Change[*Frontend] {
	touched := map[string]bool{}
	for _, change := range Changes[*ksrv1.Service](batch) {
		if touched[change.Key] = true; change.New == nil {
			delete(b.services, change.Key)
		} else {
			b.services[change.Key] = change.New
		}
	}
	// A changed slice may belong to another service than before.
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
		if b.localNode != nil && change.Key == b.localNode.node && zone != b.localNode.zone {
			b.localNode.zone = zone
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
		before := b.frontends.Get(name)
		now := b.localNode.frontends(name, b.services[name], ordered)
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
		if len(now) == 0 {
			b.frontends.Delete(b.epoch, name)
		} else {
			b.frontends.Set(b.epoch, name, now)
		}
	}
	return append(removals, others...)
}

// All returns every front end, sorted by service.
func (b *Backends) All() iter.Seq[*Frontend] { return sortedFrontends(&b.frontends) }

// OfService returns the front ends of the service "namespace/name".
func (b *Backends) OfService(name string) []*Frontend { return b.frontends.Get(name) }

// Snapshot returns the front ends as they are now. Call it where you call [Backends.Apply].
func (b *Backends) Snapshot() *BackendsSnapshot {
	b.epoch++
	return &BackendsSnapshot{b.frontends}
}

// All returns every front end, sorted by service.
func (s *BackendsSnapshot) All() iter.Seq[*Frontend] { return sortedFrontends(&s.frontends) }

// OfService returns the front ends of the service "namespace/name".
func (s *BackendsSnapshot) OfService(name string) []*Frontend { return s.frontends.Get(name) }

func sortedFrontends(byService *cow.Map[string, []*Frontend]) iter.Seq[*Frontend] {
	return func(yield func(*Frontend) bool) {
		for _, name := range slices.Sorted(byService.Keys()) {
			for _, each := range byService.Get(name) {
				if !yield(each) {
					return
				}
			}
		}
	}
}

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
