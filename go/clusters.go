package ksr

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"example.com/ksr/internal/memory"
)

// An error about an unknown cluster names at most this many others.
const maxClustersListed = 20

// Clusters returns the sorted names of the clusters that etcd has under a root, such as "/ksr". The etcd role must cover
// them all. While etcd cannot be reached, it waits until ctx ends.
func Clusters(ctx context.Context, etcd *clientv3.Client, root string) ([]string, error) {
	first := func(keys keyRange) (string, error) {
		reply, err := etcd.Get(ctx, keys.start, clientv3.WithRange(keys.end), clientv3.WithLimit(1), clientv3.WithKeysOnly())
		if err != nil || len(reply.Kvs) == 0 {
			return "", err
		}
		return string(reply.Kvs[0].Key), nil
	}
	if store := memory.Of(etcd); store != nil {
		all := store.SortedKeys()
		first = func(keys keyRange) (string, error) {
			if i := slices.IndexFunc(all, keys.contains); i >= 0 {
				return all[i], nil
			}
			return "", nil
		}
	} else if etcd == nil || etcd.ActiveConnection() == nil {
		return nil, fmt.Errorf("ksr: %w", errNoConnection)
	}
	names, err := listClusters(first, strings.TrimSuffix(root, "/"), math.MaxInt)
	if err != nil {
		return nil, fmt.Errorf("ksr: cannot list the clusters under %s: %w", root, err)
	}
	return names, nil
}

// listClusters skips from folder to folder. first returns the first key in a range, or "" if there is none.
func listClusters(first func(keyRange) (string, error), root string, most int) (names []string, err error) {
	parent := root + "/v1/"
	for rest := prefixRange(parent); len(names) < most; {
		key, err := first(rest)
		if err != nil {
			return nil, err
		} else if key == "" {
			break
		}
		rest.start = key + "\x00"
		if name, _, isFolder := strings.Cut(strings.TrimPrefix(key, parent), "/"); isFolder {
			rest.start = prefixRange(parent + name + "/").end
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool { return !dnsName.MatchString(name) }), nil
}

// otherClusters returns the names of other clusters, if the view is starting and etcd has no keys of its own cluster.
func (a *attempt) otherClusters() []string {
	first := func(keys keyRange) (string, error) {
		request := &pb.RangeRequest{Key: []byte(keys.start), RangeEnd: []byte(keys.end), Limit: 1, KeysOnly: true}
		reply := new(pb.RangeResponse)
		if err := a.conn.Invoke(a.ctx, rangeMethod, request, reply); err != nil || len(reply.Kvs) == 0 {
			return "", err
		}
		return string(reply.Kvs[0].Key), nil
	}
	if a.history != empty {
		return nil
	} else if own, err := first(prefixRange(a.clusterPrefix(a.cluster))); own != "" || err != nil {
		return nil
	}
	// The names only improve a message, so an error is ignored.
	names, _ := listClusters(first, a.root, maxClustersListed)
	if slices.Contains(names, a.cluster) {
		return nil
	}
	return names
}
