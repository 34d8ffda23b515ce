// Fleet runs a firewall agent for each node, each with its own etcd client, and prints a line of JSON for each batch.
//
//	fleet ENDPOINT,... NODE...
//
// It is the Go twin of tests/fleet/fleet.rs. This file is also built against released clients, so it uses nothing that
// they lack.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"log/slog"
	"os"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"example.com/ksr"
)

// Counting a set takes a pass over its members. So while an agent is current, a large set is counted only this often.
const (
	largeSet   = 1000
	countEvery = 3 * time.Second
)

type line struct {
	Agent  int             `json:"agent"`
	Micros int64           `json:"micros"`
	Status string          `json:"status"`
	Pods   map[string]*int `json:"pods"`
	Sets   map[string]int  `json:"sets"`
}

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: fleet ENDPOINT,... NODE...")
	}
	for agent, node := range os.Args[2:] {
		go run(agent, node)
	}
	select {}
}

// dial.go replaces this where ksr.Dial can be used.
var dial = newClient

func newClient(address, secret string) (*clientv3.Client, error) {
	config := clientv3.Config{Endpoints: strings.Split(address, ","), DialKeepAliveTime: 10 * time.Second, Logger: zap.NewNop()}
	config.Username, config.Password, _ = strings.Cut(os.Getenv("ETCD_LOGIN"), ":")
	if secret != "" {
		files := transport.TLSInfo{TrustedCAFile: secret + "/ca.crt", CertFile: secret + "/tls.crt", KeyFile: secret + "/tls.key"}
		var err error
		if config.TLS, err = files.ClientConfig(); err != nil {
			return nil, err
		}
	}
	return clientv3.New(config)
}

func run(agent int, node string) {
	etcd, err := dial(os.Args[1], os.Getenv("ETCD_TLS"))
	if err != nil {
		log.Fatal(err)
	}
	view, err := ksr.Follow(context.Background(), etcd, ksr.ForFirewall(node), ksr.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		log.Fatal(err)
	}
	sizes := map[string]int{}
	uncounted := map[string]bool{}
	nextCount := time.Now()
	for before := ""; ; before = status(view) {
		batch := next(view, len(uncounted) > 0, nextCount)
		l := line{agent, time.Now().UnixMicro(), status(view), map[string]*int{}, map[string]int{}}
		for _, name := range batch.FirewallPods {
			if l.Pods[name] = nil; view.Firewall().Pod(name) != nil {
				l.Pods[name] = new(len(view.Firewall().Pod(name).Ips))
			}
		}
		for _, set := range batch.FirewallSets {
			uncounted[set] = true
		}
		countsAll := before != "current" || l.Status != "current" || !time.Now().Before(nextCount)
		for set := range uncounted {
			if countsAll || sizes[set] < largeSet {
				size := 0
				for range view.Firewall().Members(set) {
					size++
				}
				sizes[set], l.Sets[set] = size, size
				delete(uncounted, set)
			}
		}
		if countsAll {
			nextCount = time.Now().Add(countEvery)
		}
		if err := json.NewEncoder(os.Stdout).Encode(l); err != nil {
			log.Fatal(err)
		}
	}
}

// next returns an empty batch if it has a deadline, and no batch comes by then.
func next(view *ksr.View, hasDeadline bool, deadline time.Time) *ksr.Batch {
	ctx := context.Background()
	if hasDeadline {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	if batch, err := view.Next(ctx); err == nil {
		return batch
	}
	return &ksr.Batch{}
}

func status(view *ksr.View) string {
	switch err := view.Stale(); {
	case err == nil:
		return "current"
	case errors.Is(err, ksr.ErrDisconnected):
		return "disconnected"
	case errors.Is(err, ksr.ErrNoReflector):
		return "no reflector"
	case errors.Is(err, ksr.ErrBehind):
		return "behind"
	}
	return "incomplete"
}
