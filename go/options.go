package ksr

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strings"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/ksrv1"
)

// An Option selects what a view holds, or changes one of the view's settings.
type Option struct {
	set  func(*settings)
	hold func(*View) error
}

type settings struct {
	root, cluster string
	log           *slog.Logger
	stateFile     *string
	metrics       *Metrics
	metricsName   string
}

func (s settings) clusterPrefix(cluster string) string { return s.root + "/v1/" + cluster + "/" }

// WithCluster sets the reflector's --root and --cluster. The defaults are "/ksr" and "default".
func WithCluster(root, cluster string) Option {
	return Option{set: func(s *settings) { s.root, s.cluster = strings.TrimSuffix(root, "/"), cluster }}
}

// WithLogger sets the logger, which is [slog.Default] otherwise. The view logs when it becomes stale or current, when
// it cannot decode a value or use its state file, and when its node seems not to exist.
func WithLogger(log *slog.Logger) Option {
	return Option{set: func(s *settings) { s.log = log }}
}

// WithStateFile makes the view save its state in this file, and start from it. Each view needs a file of its own, in a
// folder that exists. A state from the file comes with [ErrSaved], and is stale until etcd has confirmed it.
func WithStateFile(path string) Option {
	return Option{set: func(s *settings) { s.stateFile = &path }}
}

// WithMetrics adds the view to the metrics, with name as its label "view". Call [Batch.MarkApplied] for each batch.
func WithMetrics(metrics *Metrics, name string) Option {
	return Option{set: func(s *settings) { s.metrics, s.metricsName = metrics, name }}
}

// All adds every object of a kind to the view.
func All[T Object]() Option {
	return Option{hold: func(v *View) error { return holdObjects[T](v, folderOf[T](), "", "", "") }}
}

// InNamespace adds the objects of a kind in one namespace. Pass it once for each namespace.
func InNamespace[T Namespaced](namespace string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(checkName("namespace", namespace), holdObjects[T](v, folderOf[T](), "", namespace+"/", ""))
	}}
}

// PodsOnNode adds the pods of one node. The view can hold no other pods, and the reflector must have pods-by-node
// turned on.
func PodsOnNode(node string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(checkName("node", node), holdObjects[*ksrv1.Pod](v, "pods-by-node", node+"/", "", node))
	}}
}

// OneNode adds one Node object.
func OneNode(node string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(checkName("node", node), holdObjects[*ksrv1.Node](v, "nodes", "", node, node))
	}}
}

// ForBackends adds what [Backends] needs: all services, all endpoint slices, and the node itself for its zone.
func ForBackends(node string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(All[*ksrv1.Service]().hold(v), All[*ksrv1.EndpointSlice]().hold(v), OneNode(node).hold(v))
	}}
}

// ForFirewall adds one node's pods with their rules, and the sets that the rules name. The reflector must have firewall
// turned on.
func ForFirewall(node string) Option {
	return Option{hold: func(v *View) error {
		if v.firewall != nil {
			return errors.New("a view holds the firewall of one node; start another for the second")
		}
		clusterPrefix := v.clusterPrefix(v.cluster)
		v.firewall = newFirewall(clusterPrefix+"firewall/", node)
		v.scopes = append(v.scopes, scope{
			isAtomic: true,
			node:     node,
			keys:     prefixRange(v.firewall.nodePrefix),
			writers:  []writerName{{clusterPrefix, "firewall"}},
			links:    v.firewall.namedSets,
		})
		return checkName("node", node)
	}}
}

// ForAddresses adds the owner of every address in the cluster. The reflector must have addresses turned on.
func ForAddresses() Option {
	return Option{hold: func(v *View) error {
		if v.Addresses() == nil {
			clusterPrefix := v.clusterPrefix(v.cluster)
			prefix := clusterPrefix + "addresses/"
			v.tables = append(v.tables, &Addresses{prefix: prefix})
			v.scopes = append(v.scopes, scope{keys: prefixRange(prefix), writers: []writerName{{clusterPrefix, "addresses"}}})
		}
		return nil
	}}
}

// Custom adds the keys under prefix, which the custom reflector of that name writes. Their values are []byte. Pass it
// for every reflector that shares the prefix, or else the other reflectors' keys will seem deleted after a wipe. Name a
// reflector of another cluster as "cluster/name".
func Custom(name, prefix string) Option {
	return Option{hold: func(v *View) error {
		cluster, reflector, isOther := strings.Cut(name, "/")
		if !isOther {
			cluster = v.cluster
			reflector = name
		}
		if reflector == "" || strings.Contains(reflector, "/") {
			return fmt.Errorf("%q is not a custom reflector's name; give its name setting", name)
		}
		if own := v.root + "/v1/"; overlap(prefix, own) {
			return fmt.Errorf("the prefix %q overlaps %s; give the custom reflector's own prefix", prefix, own)
		}
		keep := func(_ string, value []byte) ([]byte, error) { return append([]byte{}, value...), nil }
		writers := []writerName{{v.clusterPrefix(cluster), "custom/" + reflector}}
		held := scope{keys: prefixRange(prefix), writers: writers}
		return errors.Join(checkName("cluster", cluster), hold(v, held, "", keep, bytes.Equal))
	}}
}

// holdObjects adds the keys that begin with folder/subfolder+start. An object's name is the part of its key after
// subfolder. If the combined text does not end with a slash, it selects a single key. If the keys are those of one
// node, node names it.
func holdObjects[T Object](v *View, folder, subfolder, start, node string) error {
	clusterPrefix := v.clusterPrefix(v.cluster)
	base := clusterPrefix + folder + "/" + subfolder
	keys := prefixRange(base + start)
	if !strings.HasSuffix(keys.start, "/") {
		keys = oneKey(keys.start)
	}
	equal := func(a, b T) bool { return proto.Equal(a, b) }
	return hold(v, scope{keys: keys, writers: []writerName{{clusterPrefix, folder}}, node: node}, base, decodeObject[T], equal)
}

func hold[T any](v *View, s scope, base string, decode func(string, []byte) (T, error), equal func(a, b T) bool) error {
	t := find[*table[T]](v.tables)
	if t == nil {
		t = &table[T]{base: base, decode: decode, equal: equal}
		v.tables = append(v.tables, t)
	}
	if t.base != base {
		return errors.New("a view has its pods either from one node or by namespace; start another view")
	}
	t.ranges = append(t.ranges, s.keys)
	v.scopes = append(v.scopes, s)
	return nil
}

var dnsName = regexp.MustCompile(`^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?$`)

// checkName rejects a name that no object can have, because the view would otherwise stay current and empty for ever.
func checkName(what, name string) error {
	if !dnsName.MatchString(name) {
		return fmt.Errorf("no %s can be called %q; use lower-case letters, digits, '-' and '.'", what, name)
	}
	return nil
}

func overlap(a, b string) bool { return strings.HasPrefix(a, b) || strings.HasPrefix(b, a) }
