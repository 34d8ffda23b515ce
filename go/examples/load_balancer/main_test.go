package main

import (
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"example.com/ksr"
	"example.com/ksr/ksrtest"
	"example.com/ksr/ksrv1"
)

func putWeb(store *ksrtest.Store, address string, isReady bool) {
	const tcp = ksrv1.Protocol_PROTOCOL_TCP
	metadata := &ksrv1.Metadata{Namespace: "shop", Name: "web"}
	store.Put(
		&ksrv1.Service{Metadata: metadata, ClusterIps: []string{"10.96.0.7"}, Ports: []*ksrv1.Service_Port{{Protocol: tcp, Port: 80}}},
		&ksrv1.EndpointSlice{
			Metadata: metadata, Service: "web", AddressType: ksrv1.EndpointSlice_ADDRESS_TYPE_IPV4,
			Ports:     []*ksrv1.EndpointPort{{Protocol: tcp, Port: new(uint32(8080))}},
			Endpoints: []*ksrv1.EndpointSlice_Endpoint{{Addresses: []string{address}, Ready: isReady, Serving: true, Terminating: !isReady}},
		},
	)
}

func TestTheSecondClusterComesFirstWhileTheFirstDrains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		east := ksrtest.NewStore(t)
		west := east.WithCluster("/ksr", "west")
		putWeb(east, "10.1.0.1", true)
		putWeb(west, "10.2.0.1", true)
		var clusters []*atomic.Pointer[ksr.BackendsSnapshot]
		for _, name := range []string{"default", "west"} {
			clusters = append(clusters, follow(must(ksr.Follow(t.Context(), east.Client(), ksr.WithCluster("/ksr", name),
				ksr.All[*ksrv1.Service](), ksr.All[*ksrv1.EndpointSlice]()))))
		}
		expectOrder := func(expected string) {
			t.Helper()
			// This waits until the balancer has applied every batch.
			synctest.Wait()
			order := ""
			for _, backend := range choose(clusters, "shop/web", "") {
				order += fmt.Sprint(backend.Addr, " ")
			}
			if order != expected {
				t.Errorf("got %q, and expected %q", order, expected)
			}
		}
		expectOrder("10.1.0.1:8080 10.2.0.1:8080 ")
		putWeb(east, "10.1.0.1", false)
		expectOrder("10.2.0.1:8080 10.1.0.1:8080 ")
		west.MakeStale(ksr.ErrNoReflector)
		expectOrder("10.2.0.1:8080 10.1.0.1:8080 ")
	})
}
