package ksr_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	clientv3 "go.etcd.io/etcd/client/v3"

	"example.com/ksr"
	"example.com/ksr/ksrv1"
)

// connect stands for ksr.Dial, with your own address and Secret.
func connect() *clientv3.Client { return ksr.SampleStore }

func ExampleFollow() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	view, err := ksr.Follow(ctx, connect(), ksr.All[*ksrv1.Service](), ksr.InNamespace[*ksrv1.Pod]("shop"))
	if err != nil {
		log.Fatal(err)
	}
	for batch := range view.Batches() {
		if errors.Is(batch.Stale, ksr.ErrNoReflector) {
			fmt.Println("ksr is down, so these objects are getting older")
		}
		for _, change := range ksr.Changes[*ksrv1.Pod](batch) {
			fmt.Println(change.Key, "is at", ksr.Addrs(change.New.GetIps()))
		}
		if batch.First {
			break // An agent would go on.
		}
	}
	// Output:
	// ksr is down, so these objects are getting older
	// shop/web-0 is at [10.1.1.5]
}

func ExampleBackends() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	view, err := ksr.Follow(ctx, connect(), ksr.ForBackends("node-1"))
	if err != nil {
		log.Fatal(err)
	}
	backends := ksr.NewBackends("node-1")
	for batch := range view.Batches() {
		for _, change := range backends.Apply(batch) {
			if change.New != nil {
				fmt.Println("send", change.New, "to", change.New.Backends)
			} else {
				fmt.Println("remove", change.Old)
			}
		}
		if batch.First {
			break // An agent would go on.
		}
	}
	// Output: send 10.96.0.7:80/TCP to [10.1.1.5:8080]
}

func ExampleFirewall() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	view, err := ksr.Follow(ctx, connect(), ksr.ForFirewall("node-1"))
	if err != nil {
		log.Fatal(err)
	}
	for !view.HasState() {
		if _, err := view.Next(ctx); err != nil {
			log.Fatal(err)
		}
	}
	for _, from := range ksr.Addrs([]string{"10.1.1.5", "10.1.1.9"}) {
		fmt.Println(from, view.Firewall().Allows("shop/db-0", ksr.Ingress, from, ksrv1.Protocol_PROTOCOL_TCP, 5432))
	}
	// Output:
	// 10.1.1.5 true
	// 10.1.1.9 false
}

func ExampleMatches() {
	notCanary := &ksrv1.Selector_Requirement{Key: "track", Operator: ksrv1.Selector_OPERATOR_NOT_IN, Values: []string{"canary"}}
	selector := &ksrv1.Selector{MatchLabels: map[string]string{"app": "web"}, MatchExpressions: []*ksrv1.Selector_Requirement{notCanary}}
	fmt.Println(ksr.Matches(selector, map[string]string{"app": "web"}))
	fmt.Println(ksr.Matches(selector, map[string]string{"app": "web", "track": "canary"}))
	fmt.Println(ksr.Matches(selector, map[string]string{"app": "db"}))
	// Output:
	// true
	// false
	// false
}

func ExampleAddrs() {
	pod := &ksrv1.Pod{Ips: []string{"10.1.1.5", "fd00::5"}}
	for _, addr := range ksr.Addrs(pod.Ips) {
		fmt.Println(addr, addr.Is4())
	}
	// Output:
	// 10.1.1.5 true
	// fd00::5 false
}
