// This tiny agent prints the pods of one node, and then each change.
//
//	go run ./examples/agent 127.0.0.1:2379 node-1
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"example.com/ksr"
	"example.com/ksr/ksrv1"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: agent ETCD-ENDPOINT NODE")
	}
	etcd, err := ksr.Dial(os.Args[1], "")
	if err != nil {
		log.Fatal(err)
	}
	view, err := ksr.Follow(context.Background(), etcd, ksr.PodsOnNode(os.Args[2]))
	if err != nil {
		log.Fatal(err)
	}
	for batch := range view.Batches() {
		for _, change := range ksr.Changes[*ksrv1.Pod](batch) {
			if change.New != nil {
				fmt.Printf("put %q at %v\n", change.Key, ksr.Addrs(change.New.Ips))
			} else {
				fmt.Printf("delete %q\n", change.Key)
			}
		}
	}
}
