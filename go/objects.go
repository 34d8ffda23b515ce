package ksr

import (
	"errors"
	"net/netip"
	"path"
	"slices"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/internal/kinds"
	"example.com/ksr/ksrv1"
)

// Object is a kind that a view can hold.
type Object interface {
	*ksrv1.Namespace | *ksrv1.Node | *ksrv1.ServiceCidr |
		*ksrv1.Pod | *ksrv1.Service | *ksrv1.EndpointSlice | *ksrv1.Endpoints | *ksrv1.NetworkPolicy
	proto.Message
	GetMetadata() *ksrv1.Metadata
}

// Value is an [Object], or the bytes of a custom key.
type Value interface {
	*ksrv1.Namespace | *ksrv1.Node | *ksrv1.ServiceCidr |
		*ksrv1.Pod | *ksrv1.Service | *ksrv1.EndpointSlice | *ksrv1.Endpoints | *ksrv1.NetworkPolicy | []byte
}

// Namespaced is a kind whose objects are in namespaces.
type Namespaced interface {
	Object
	*ksrv1.Pod | *ksrv1.Service | *ksrv1.EndpointSlice | *ksrv1.Endpoints | *ksrv1.NetworkPolicy
}

func folderOf[T Object]() string {
	var kind T
	return kinds.Of(kind).Folder
}

func decodeObject[T Object](name string, value []byte) (T, error) {
	var kind T
	object := kind.ProtoReflect().New().Interface().(T)
	if err := kinds.Decode(value, object); err != nil {
		return nil, err
	}
	// Arbitrary bytes often parse as an empty message.
	if object.GetMetadata().GetName() != path.Base(name) {
		return nil, errors.New("it is not the object that its key names")
	}
	return object, nil
}

// Addrs parses a message's addresses, such as a pod's Ips. It skips any text that is not an IP address.
func Addrs(texts []string) []netip.Addr {
	var addrs []netip.Addr
	for _, text := range texts {
		if addr, err := netip.ParseAddr(text); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Matches reports whether the labels satisfy the selector. A nil selector matches nothing, and neither does a
// requirement with an unknown operator.
func Matches(selector *ksrv1.Selector, labels map[string]string) bool {
	for key, wanted := range selector.GetMatchLabels() {
		if value, ok := labels[key]; !ok || value != wanted {
			return false
		}
	}
	for _, requirement := range selector.GetMatchExpressions() {
		value, exists := labels[requirement.Key]
		listed := exists && slices.Contains(requirement.Values, value)
		switch operator := requirement.Operator; {
		case operator == ksrv1.Selector_OPERATOR_IN && listed:
		case operator == ksrv1.Selector_OPERATOR_NOT_IN && !listed:
		case operator == ksrv1.Selector_OPERATOR_EXISTS && exists:
		case operator == ksrv1.Selector_OPERATOR_DOES_NOT_EXIST && !exists:
		default:
			return false
		}
	}
	return selector != nil
}

func knownProtocol(protocol ksrv1.Protocol) bool {
	_, named := ksrv1.Protocol_name[int32(protocol)]
	return named && protocol != ksrv1.Protocol_PROTOCOL_UNRECOGNIZED
}
