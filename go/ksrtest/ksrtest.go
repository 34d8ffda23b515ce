// Package ksrtest has a store in memory, with which an agent's tests get real views and need no server.
//
//	store := ksrtest.NewStore(t)
//	store.Put(&ksrv1.Service{Metadata: &ksrv1.Metadata{Namespace: "shop", Name: "web"}})
//	view, err := ksr.Follow(t.Context(), store.Client(), ksr.All[*ksrv1.Service]())
package ksrtest

import (
	"bytes"
	"encoding/json"
	"maps"
	"path"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"example.com/ksr/internal/kinds"
	"example.com/ksr/internal/memory"
	"example.com/ksr/ksrv1"
)

// An Object is a message of one of the kinds that a view can hold.
type Object interface {
	proto.Message
	GetMetadata() *ksrv1.Metadata
}

// A Store stands in for etcd and ksr. It fails the test if it is used wrongly.
//
// A write has reached every view when it returns, so the view's next batch has it. A write that changes nothing in a
// view causes no batch. The store computes nothing, so load a firewall's keys with [Store.LoadPreview]. Its views
// neither read nor write their state files.
type Store struct {
	t             testing.TB
	memory        *memory.Store
	clusterPrefix string
	loaded        *previews
}

// previews has the keys that each cluster's last preview wrote.
type previews struct {
	sync.Mutex
	byCluster map[string]map[string][]byte
}

// NewStore returns an empty store, which is complete and current. Its views end with the test.
func NewStore(t testing.TB) *Store {
	return &Store{t: t, memory: &memory.Store{}, clusterPrefix: "/ksr/v1/default/", loaded: &previews{byCluster: map[string]map[string][]byte{}}}
}

// WithCluster returns the same store, for the objects and the staleness of another cluster.
func (s *Store) WithCluster(root, cluster string) *Store {
	return &Store{t: s.t, memory: s.memory, loaded: s.loaded, clusterPrefix: strings.TrimSuffix(root, "/") + "/v1/" + cluster + "/"}
}

// Client returns a client to pass to the code under test, in place of one from ksr.Dial. Only ksr.Follow and
// ksr.Clusters can use it.
func (s *Store) Client() *clientv3.Client { return s.memory.Client(s.t.Context()) }

// Put adds or replaces objects, in one batch. A pod with a node is also among that node's pods.
func (s *Store) Put(objects ...Object) {
	s.t.Helper()
	values := s.deletes(objects)
	for _, object := range objects {
		value, err := proto.Marshal(object)
		if err != nil {
			s.t.Fatalf("ksrtest: %s: %v", s.key(object), err)
		}
		values[s.key(object)] = value
	}
	for _, object := range objects {
		if key, ok := s.keyByNode(object, values[s.key(object)]); ok {
			values[key] = values[s.key(object)]
		}
	}
	s.memory.Write(values)
}

// Delete deletes the objects of these kinds, namespaces and names, in one batch.
func (s *Store) Delete(objects ...Object) {
	s.t.Helper()
	s.memory.Write(s.deletes(objects))
}

// SetKey writes a whole key, such as one of a custom reflector. A nil value deletes the key.
func (s *Store) SetKey(key string, value []byte) { s.memory.Write(map[string][]byte{key: value}) }

// LoadPreview writes the keys that `ksr preview --schema v1 -o json` has printed. In the same batch, it deletes the
// other keys of the preview that was loaded before.
func (s *Store) LoadPreview(output []byte) {
	s.t.Helper()
	var preview struct {
		Items []struct {
			Reflector, Key string
			Value          json.RawMessage
		}
	}
	if err := json.Unmarshal(bytes.TrimPrefix(output, []byte("\ufeff")), &preview); err != nil {
		s.t.Fatalf("ksrtest: this is not the output of `ksr preview -o json`: %v", err)
	} else if preview.Items == nil {
		s.t.Fatal("ksrtest: this is not the output of `ksr preview -o json`: it has no items")
	}
	values := map[string][]byte{}
	hasOnlyContiv := len(preview.Items) > 0
	for _, item := range preview.Items {
		hasOnlyContiv = hasOnlyContiv && strings.HasPrefix(item.Reflector, "contiv/")
		if strings.HasPrefix(item.Reflector, "v1/") && !strings.HasPrefix(item.Key, s.clusterPrefix) {
			s.t.Fatalf("ksrtest: the key %q is not under %s; give the store the preview's cluster", item.Key, s.clusterPrefix)
		}
		values[item.Key] = storedForm(item.Value)
	}
	if hasOnlyContiv {
		s.t.Fatal("ksrtest: the preview has only the contiv schema; run it with --schema v1")
	}
	s.loaded.Lock()
	defer s.loaded.Unlock()
	withDeletes := map[string][]byte{}
	for key := range s.loaded.byCluster[s.clusterPrefix] {
		withDeletes[key] = nil
	}
	maps.Copy(withDeletes, values)
	s.loaded.byCluster[s.clusterPrefix] = values
	s.memory.Write(withDeletes)
}

// MakeStale makes this cluster's views stale, for a reason such as ksr.ErrDisconnected. Until [Store.MakeCurrent], they
// get no changes, and a new view has no state.
func (s *Store) MakeStale(reason error) {
	s.t.Helper()
	if reason == nil {
		s.t.Fatal("ksrtest: give a reason, such as ksr.ErrDisconnected")
	}
	s.memory.SetStale(s.clusterPrefix, reason)
}

// MakeCurrent makes the views current again. Each gets all that it has missed in one batch.
func (s *Store) MakeCurrent() { s.memory.SetStale(s.clusterPrefix, nil) }

// storedForm undoes what a preview does to a value. It shows one that is not a JSON object or array as a string.
func storedForm(shown json.RawMessage) []byte {
	var text string
	if json.Unmarshal(shown, &text) == nil {
		return append([]byte{}, text...)
	}
	var compact bytes.Buffer
	// The value has been parsed already, so this cannot fail.
	_ = json.Compact(&compact, shown)
	return compact.Bytes()
}

func (s *Store) deletes(objects []Object) map[string][]byte {
	s.t.Helper()
	values := map[string][]byte{}
	for _, object := range objects {
		values[s.key(object)] = nil
		if key, ok := s.keyByNode(object, s.memory.Get(s.key(object))); ok {
			values[key] = nil
		}
	}
	return values
}

func (s *Store) key(object Object) string {
	s.t.Helper()
	kind, metadata := kinds.Of(object), object.GetMetadata()
	if metadata.GetName() == "" {
		s.t.Fatalf("ksrtest: one of the %s has no name; set its metadata", kind.Folder)
	} else if kind.IsNamespaced && metadata.Namespace == "" {
		s.t.Fatalf("ksrtest: %s %q: set its namespace", kind.Folder, metadata.Name)
	} else if !kind.IsNamespaced && metadata.Namespace != "" {
		s.t.Fatalf("ksrtest: %s %q: remove its namespace", kind.Folder, metadata.Name)
	}
	return s.clusterPrefix + path.Join(kind.Folder, metadata.Namespace, metadata.Name)
}

// keyByNode returns the second key of an object that has this stored value, if it is a pod on a node.
func (s *Store) keyByNode(object Object, value []byte) (string, bool) {
	var stored ksrv1.Pod
	if _, isPod := object.(*ksrv1.Pod); !isPod || kinds.Decode(value, &stored) != nil || stored.Node == "" {
		return "", false
	}
	metadata := object.GetMetadata()
	return s.clusterPrefix + path.Join("pods-by-node", stored.Node, metadata.Namespace, metadata.Name), true
}
