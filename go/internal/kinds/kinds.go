// Package kinds says where each kind of object is stored, and decodes stored values.
package kinds

import (
	"bytes"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// A Kind is stored in its Folder, under a cluster's prefix.
type Kind struct {
	Folder       string
	IsNamespaced bool
}

var byMessage = map[string]Kind{
	"Namespace":     {"namespaces", false},
	"Node":          {"nodes", false},
	"ServiceCidr":   {"servicecidrs", false},
	"Pod":           {"pods", true},
	"Service":       {"services", true},
	"EndpointSlice": {"endpointslices", true},
	"Endpoints":     {"endpoints", true},
	"NetworkPolicy": {"networkpolicies", true},
}

// Of returns the kind of a message, which may be a nil pointer.
func Of(object proto.Message) Kind {
	return byMessage[string(object.ProtoReflect().Descriptor().Name())]
}

// Decode accepts both JSON and protobuf. No protobuf message starts with a brace.
func Decode(value []byte, into proto.Message) error {
	if bytes.HasPrefix(value, []byte("{")) {
		return protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(value, into)
	}
	return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(value, into)
}
