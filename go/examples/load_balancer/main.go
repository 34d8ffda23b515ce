// This load balancer forwards TCP to the first cluster that has a ready back end. See docs/production-agents.md.
package main

import (
	"cmp"
	"context"
	"example.com/ksr"
	"example.com/ksr/ksrv1"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

func main() {
	etcd := must(ksr.Dial(os.Getenv("ETCD"), os.Getenv("SECRET_FOLDER")))
	metrics, clusters := &ksr.Metrics{}, []*atomic.Pointer[ksr.BackendsSnapshot]{}
	for name := range strings.SplitSeq(cmp.Or(os.Getenv("CLUSTERS"), "default"), ",") {
		clusters = append(clusters, follow(must(ksr.Follow(context.Background(), etcd, ksr.All[*ksrv1.Service](), ksr.All[*ksrv1.EndpointSlice](),
			ksr.WithCluster("/ksr", name), ksr.WithMetrics(metrics, name), ksr.WithStateFile(cmp.Or(os.Getenv("STATE_FOLDER"), ".")+"/"+name+".state")))))
	}
	scrapes := must(net.Listen("tcp", cmp.Or(os.Getenv("METRICS"), "127.0.0.1:9193")))
	go http.Serve(scrapes, metrics)
	// A socket on standard input outlives this process, so new connections wait there during a restart.
	listener, _ := net.FileListener(os.Stdin)
	if _, isInherited := listener.(*net.TCPListener); !isInherited {
		listener = must(net.Listen("tcp", cmp.Or(os.Getenv("LISTEN"), "127.0.0.1:8080")))
	}
	stopped, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	context.AfterFunc(stopped, func() { listener.Close(); scrapes.Close() })
	var open sync.WaitGroup
	for stopped.Err() == nil {
		if client, err := listener.Accept(); err == nil {
			open.Go(func() { forward(client.(*net.TCPConn), choose(clusters, os.Getenv("SERVICE"), os.Getenv("PORT_NAME"))) })
		} else {
			time.Sleep(100 * time.Millisecond) // The process may be out of file descriptors for a while.
		}
	}
	open.Wait()
}

// follow returns after the first batch, which has the saved state if there is one.
func follow(view *ksr.View) *atomic.Pointer[ksr.BackendsSnapshot] {
	latest, backends := &atomic.Pointer[ksr.BackendsSnapshot]{}, ksr.NewBackendsWithoutNode()
	apply := func(batch *ksr.Batch) bool {
		backends.Apply(batch)
		latest.Store(backends.Snapshot())
		batch.MarkApplied()
		return true
	}
	apply(must(view.Next(context.Background())))
	go view.Batches()(apply)
	return latest
}

// choose returns the back ends to try: each cluster's ready ones in random order, and then the draining ones.
func choose(clusters []*atomic.Pointer[ksr.BackendsSnapshot], service, portName string) []ksr.Backend {
	byDraining := map[bool][]ksr.Backend{}
	for _, each := range clusters {
		for _, f := range each.Load().OfService(service) {
			if f.Kind == ksr.ClusterIP && f.PortName == portName {
				for _, i := range rand.Perm(len(f.BackendDetails)) {
					byDraining[f.BackendDetails[i].Draining] = append(byDraining[f.BackendDetails[i].Draining], f.BackendDetails[i])
				}
			}
		}
	}
	return append(byDraining[false], byDraining[true]...)
}

func forward(client *net.TCPConn, backends []ksr.Backend) {
	defer client.Close()
	for _, backend := range backends {
		if server, err := net.DialTimeout("tcp", backend.Addr.String(), time.Second); err == nil {
			defer server.Close()
			var copies sync.WaitGroup
			copies.Go(func() { io.Copy(server, client); server.(*net.TCPConn).CloseWrite() })
			copies.Go(func() { io.Copy(client, server); client.CloseWrite() })
			copies.Wait()
			return
		}
	}
	log.Printf("SERVICE (as namespace/name) and PORT_NAME give %d back ends, and none answers", len(backends))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
