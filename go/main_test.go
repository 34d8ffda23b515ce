package ksr

import (
	"context"
	"encoding/json"
	"os"
	"slices"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const sample = `{
	"pods/shop/web-0": {"metadata": {"name": "web-0"}, "ips": ["10.1.1.5"]},
	"services/shop/web": {"metadata": {"name": "web"}, "clusterIps": ["10.96.0.7"], "ports": [{"protocol": "PROTOCOL_TCP", "port": 80}]},
	"endpointslices/shop/web-1": {
		"metadata": {"name": "web-1"}, "service": "web", "addressType": "ADDRESS_TYPE_IPV4",
		"ports": [{"protocol": "PROTOCOL_TCP", "port": 8080}], "endpoints": [{"addresses": ["10.1.1.5"], "ready": true}]
	},
	"firewall/nodes/node-1/shop/db-0": {"pod": {"name": "shop/db-0", "policySets": ["db"], "ingressDefault": "ACTION_DENY"}},
	"firewall/sets/policies/db/db": {"policy": {"name": "shop/db", "ingress": [
		{"action": "ACTION_ALLOW", "peers": [{"set": "web"}], "ports": [{"protocol": "PROTOCOL_TCP", "first": 5432, "last": 5432}]}
	]}},
	"firewall/sets/peers/web/shop/web-0": {"member": {"ips": ["10.1.1.5"]}}
}`

// SampleStore is a real etcd with a small application in it, for the examples.
var SampleStore *clientv3.Client

type wholeRun struct{ cleanups []func() }

func (r *wholeRun) Cleanup(cleanup func())   { r.cleanups = append(r.cleanups, cleanup) }
func (r *wholeRun) Context() context.Context { return context.Background() }
func (r *wholeRun) Fatal(reasons ...any)     { panic(reasons) }

func (r *wholeRun) TempDir() string {
	folder := must(os.MkdirTemp("", "ksr"))
	r.Cleanup(func() { os.RemoveAll(folder) })
	return folder
}

func TestMain(m *testing.M) {
	run := &wholeRun{}
	keys := writes{}
	etcd := startServer(run)
	must(0, json.Unmarshal([]byte(sample), &keys))
	for _, folder := range []string{"pods", "services", "endpointslices", "nodes", "firewall"} {
		keys["status/"+folder+"/complete"] = []byte("{}")
	}
	for _, e := range keys.edits() {
		must(etcd.client.Put(run.Context(), e.key, string(e.value)))
	}
	SampleStore = etcd.client
	m.Run()
	for _, cleanup := range slices.Backward(run.cleanups) {
		cleanup()
	}
}
