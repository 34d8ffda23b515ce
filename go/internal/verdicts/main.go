// Verdicts measures a packet's verdict, and a snapshot after one change, and prints the times as JSON.
//
//	verdicts FOLDER
//
// It is the Go half of benches/scale/verdicts.rs, which writes the folder.
package main

import (
	"context"
	"encoding/json"
	"log"
	"net/netip"
	"os"
	"runtime"
	"time"

	"example.com/ksr"
	"example.com/ksr/internal/memory"
	"example.com/ksr/ksrv1"
)

type work struct {
	Node    string
	Packets []struct {
		Local, Peer netip.Addr
		IsEgress    bool `json:"is_egress"`
		Protocol    string
		Port        uint16
	}
	Changes []struct {
		Key    string
		Values [2]string
	}
	Passes, Repeats int
}

type timings struct {
	Allowed        int         `json:"allowed"`
	VerdictNanos   []float64   `json:"verdict_nanos"`
	SnapshotMicros [][]float64 `json:"snapshot_micros"`
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: verdicts FOLDER")
	}
	var w work
	var preview struct {
		Items []struct {
			Key   string
			Value json.RawMessage
		}
	}
	must(0, json.Unmarshal(must(os.ReadFile(os.Args[1]+"/work.json")), &w))
	must(0, json.Unmarshal(must(os.ReadFile(os.Args[1]+"/preview.json")), &preview))
	values := map[string][]byte{}
	for _, item := range preview.Items {
		values[item.Key] = item.Value
	}
	store := &memory.Store{}
	store.Write(values)
	ctx := context.Background()
	view := must(ksr.Follow(ctx, store.Client(ctx), ksr.ForFirewall(w.Node)))
	must(view.Next(ctx))
	snapshot := view.Snapshot()

	measured := timeVerdicts(snapshot, &w)
	for _, change := range w.Changes {
		var micros []float64
		for i := range w.Repeats {
			store.Write(map[string][]byte{change.Key: []byte(change.Values[i%2])})
			started := time.Now()
			must(view.Next(ctx))
			snapshot = view.Snapshot()
			micros = append(micros, time.Since(started).Seconds()*1e6)
		}
		measured.SnapshotMicros = append(measured.SnapshotMicros, micros)
	}
	runtime.KeepAlive(snapshot)
	must(0, json.NewEncoder(os.Stdout).Encode(measured))
}

func timeVerdicts(snapshot *ksr.Snapshot, w *work) (measured timings) {
	type packet struct {
		local, peer netip.Addr
		direction   ksr.Direction
		protocol    ksrv1.Protocol
		port        uint16
	}
	var packets []packet
	for _, p := range w.Packets {
		direction := map[bool]ksr.Direction{false: ksr.Ingress, true: ksr.Egress}[p.IsEgress]
		packets = append(packets, packet{p.Local, p.Peer, direction, ksrv1.Protocol(ksrv1.Protocol_value["PROTOCOL_"+p.Protocol]), p.Port})
	}
	// The garbage from reading the files is not the verdicts' cost.
	runtime.GC()
	for range w.Passes {
		started := time.Now()
		measured.Allowed = 0
		for _, p := range packets {
			if snapshot.Firewall().AllowsPacket(p.local, p.direction, p.peer, p.protocol, p.port) {
				measured.Allowed++
			}
		}
		measured.VerdictNanos = append(measured.VerdictNanos, time.Since(started).Seconds()*1e9/float64(len(w.Packets)))
	}
	return measured
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
