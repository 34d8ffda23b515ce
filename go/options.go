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

// An Option says what a view holds, or where it finds it.
type Option struct {
	set  func(*settings)
	hold func(*View) error
}

type settings struct {
	root, cluster string
	log           *slog.Logger
}

func (s settings) home(cluster string) string { return s.root + "/v1/" + cluster + "/" }

// WithCluster gives the reflector's --root and --cluster, if they are not "/ksr" and "default".
func WithCluster(root, cluster string) Option {
	return Option{set: func(s *settings) { s.root, s.cluster = strings.TrimSuffix(root, "/"), cluster }}
}

// WithLogger replaces [slog.Default]. The view logs when it becomes stale or current, and values that it
// cannot decode.
func WithLogger(log *slog.Logger) Option {
	return Option{set: func(s *settings) { s.log = log }}
}

// All holds every object of a kind.
func All[T Object]() Option {
	return Option{hold: func(v *View) error { return holdObjects[T](v, folderOf[T](), "", "") }}
}

// InNamespace holds the objects of a kind in one namespace. Give it again for more namespaces.
func InNamespace[T Namespaced](namespace string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(checkName("namespace", namespace), holdObjects[T](v, folderOf[T](), "", namespace+"/"))
	}}
}

// PodsOnNode holds the pods of one node, as the view's only pods. The reflector needs pods-by-node.
func PodsOnNode(node string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(checkName("node", node), holdObjects[*ksrv1.Pod](v, "pods-by-node", node+"/", ""))
	}}
}

// OneNode holds one Node object.
func OneNode(node string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(checkName("node", node), holdObjects[*ksrv1.Node](v, "nodes", "", node))
	}}
}

// ForBackends holds what [Backends] needs: all services and slices, and the node itself for its zone.
func ForBackends(node string) Option {
	return Option{hold: func(v *View) error {
		return errors.Join(All[*ksrv1.Service]().hold(v), All[*ksrv1.EndpointSlice]().hold(v), OneNode(node).hold(v))
	}}
}

// ForFirewall holds one node's pods with their rules, and the sets that those name. The reflector needs firewall.
func ForFirewall(node string) Option {
	return Option{hold: func(v *View) error {
		if v.firewall != nil {
			return errors.New("a view holds the firewall of one node; start another for the second")
		}
		home := v.home(v.cluster)
		v.firewall = newFirewall(home+"firewall/", node)
		v.scopes = append(v.scopes, scope{
			keys:    prefixRange(v.firewall.nodePrefix),
			writers: []writerName{{home, "firewall"}},
			links:   v.firewall.namedSets,
		})
		return checkName("node", node)
	}}
}

// Custom holds the keys under prefix, which the custom reflector of that name writes. Their values are
// []byte. Name every reflector that shares the prefix, or its keys seem deleted after a wipe. One of another
// cluster is "cluster/name".
func Custom(name, prefix string) Option {
	return Option{hold: func(v *View) error {
		cluster, reflector, isOther := strings.Cut(name, "/")
		if !isOther {
			cluster, reflector = v.cluster, name
		}
		if reflector == "" || strings.Contains(reflector, "/") {
			return fmt.Errorf("%q is not a custom reflector's name; give its name setting", name)
		}
		if own := v.root + "/v1/"; overlap(prefix, own) {
			return fmt.Errorf("the prefix %q overlaps %s; give the custom reflector's own prefix", prefix, own)
		}
		keep := func(_ string, value []byte) ([]byte, error) { return append([]byte{}, value...), nil }
		writers := []writerName{{v.home(cluster), "custom/" + reflector}}
		held := scope{keys: prefixRange(prefix), writers: writers}
		return errors.Join(checkName("cluster", cluster), hold(v, held, "", keep, bytes.Equal))
	}}
}

// holdObjects holds the keys folder/hidden+start. They are named without the hidden part. A start that does
// not end with a slash is one key.
func holdObjects[T Object](v *View, folder, hidden, start string) error {
	home := v.home(v.cluster)
	base := home + folder + "/" + hidden
	keys := prefixRange(base + start)
	if !strings.HasSuffix(keys.start, "/") {
		keys = oneKey(keys.start)
	}
	equal := func(a, b T) bool { return proto.Equal(a, b) }
	return hold(v, scope{keys: keys, writers: []writerName{{home, folder}}}, base, decodeObject[T], equal)
}

func hold[T any](v *View, s scope, base string, decode func(string, []byte) (T, error), equal func(a, b T) bool) error {
	t := find[*table[T]](v.tables)
	if t == nil {
		t = &table[T]{base: base, decode: decode, equal: equal, values: map[string]T{}}
		v.tables = append(v.tables, t)
	}
	if t.base != base {
		return errors.New("a view has its pods either from one node or by namespace; start another view")
	}
	t.ranges, v.scopes = append(t.ranges, s.keys), append(v.scopes, s)
	return nil
}

var dnsName = regexp.MustCompile(`^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?$`)

// checkName refuses a name that nothing can have. With one, a view would be current and empty for ever.
func checkName(what, name string) error {
	if !dnsName.MatchString(name) {
		return fmt.Errorf("no %s can be called %q; use lower-case letters, digits, '-' and '.'", what, name)
	}
	return nil
}

func overlap(a, b string) bool { return strings.HasPrefix(a, b) || strings.HasPrefix(b, a) }
