package ksr

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
)

// This file plays a history's etcd to a follower. The README in casesFolder describes the histories, and
// src/client/follower/model.rs is the same model in Rust.

// A watcher that starts in the past gets its events this many milliseconds later.
const catchUp = 150

type seededHistory struct {
	Name, Role    string
	Readers       uint64
	Proxy         bool
	Latency, End  int64
	ClockOffset   *int64 `json:"clock_offset"`
	OldestCurrent int64  `json:"oldest_current"`
	Cluster       map[string][]version
	Stores        []storeHistory
	Faults        []fault
	Recoveries    [][2]int64
	Steady        [][2]int64
	Budgets       []budget
	started       time.Time

	requestsLock sync.Mutex
	// requests has the times of the requests that a budget can limit, by their kind.
	requests map[string][]int64
}

type budget struct {
	Kind        string
	From, Until int64
	Most        int
}

// In the cluster, a version begins at a time. In a store, it begins at a revision, and has a lease.
type version struct {
	begins, lease int64
	value         string
}

func (v *version) UnmarshalJSON(text []byte) error {
	return json.Unmarshal(text, &[]any{&v.begins, &v.value, &v.lease})
}

type storeHistory struct {
	Revisions, Compactions [][2]int64
	Keys                   map[string][]version
	Renewals               [][3]int64
	sortedKeys             []string
}

type fault struct {
	Kind             string
	At, Until, Queue int64
	Store            int
}

// upTo returns how many of the sorted items are at most limit.
func upTo[T any](items []T, limit int64, number func(T) int64) int {
	count, _ := slices.BinarySearchFunc(items, limit+1, func(item T, target int64) int { return cmp.Compare(number(item), target) })
	return count
}

func revisionAt(list [][2]int64, at int64) int64 {
	if count := upTo(list, at, func(each [2]int64) int64 { return each[0] }); count > 0 {
		return list[count-1][1]
	}
	return 1
}

// changes returns the last change to each key in the range that is after one revision, and not after another.
func (s *storeHistory) changes(keys keyRange, after, until int64) (kvs []*mvccpb.KeyValue) {
	for _, key := range s.sortedKeys {
		if !keys.contains(key) {
			continue
		}
		versions := s.Keys[key]
		if count := upTo(versions, until, func(v version) int64 { return v.begins }); count > 0 && versions[count-1].begins > after {
			last := versions[count-1]
			kvs = append(kvs, &mvccpb.KeyValue{Key: []byte(key), Value: []byte(last.value), ModRevision: last.begins, Lease: last.lease, Version: int64(len(last.value))})
		}
	}
	return kvs
}

func (h *seededHistory) now() int64 { return time.Since(h.started).Milliseconds() }

func (h *seededHistory) pastFaults() []fault {
	return h.Faults[:upTo(h.Faults, h.now(), func(f fault) int64 { return f.At })]
}

func (h *seededHistory) hasFault(kind string) bool {
	return slices.ContainsFunc(h.pastFaults(), func(f fault) bool { return f.Kind == kind && h.now() < f.Until })
}

func (h *seededHistory) count(kind string) {
	h.requestsLock.Lock()
	defer h.requestsLock.Unlock()
	h.requests[kind] = append(h.requests[kind], h.now())
}

func (h *seededHistory) store() *storeHistory {
	if past := h.pastFaults(); len(past) > 0 {
		return &h.Stores[past[len(past)-1].Store]
	}
	return &h.Stores[0]
}

func (h *seededHistory) sleepUntil(ctx context.Context, at int64) {
	sleep(ctx, time.Duration(at-h.now())*time.Millisecond)
}

func (h *seededHistory) denies(key []byte) bool {
	return strings.Contains(string(key), "/heartbeat/") && h.Role != "heartbeat" || strings.Contains(string(key), "/behind/") && h.Role == "status"
}

type modelConnection struct {
	*seededHistory
	opened int64
}

func (c *modelConnection) Close() error { return nil }

// check fails or hangs if the connection does. It returns the fault that makes the member lag, if there is one.
func (c *modelConnection) check(ctx context.Context) (lag *fault, err error) {
	for _, f := range c.pastFaults() {
		switch isOn := c.now() < f.Until; {
		case f.Kind == "silence" && c.opened < f.At:
			<-ctx.Done()
		case f.Kind == "break" && c.opened < f.Until:
			return nil, errors.New("cut")
		case f.Kind == "lag" && isOn && c.opened < f.At, f.Kind == "lag everywhere" && isOn:
			lag = &f
		}
	}
	return lag, ctx.Err()
}

// arrival returns the time at which the member takes up a request that is sent now.
func (c *modelConnection) arrival() int64 {
	at := c.now() + c.Latency
	for _, f := range c.pastFaults() {
		if c.now() < f.Until && (f.Kind != "busy member" || c.opened < f.At) {
			at += f.Queue
		}
	}
	return at
}

// ask waits for a round trip, and returns the revision that the answer reflects.
func (c *modelConnection) ask(ctx context.Context, serializable bool) (int64, error) {
	arrived := c.arrival()
	c.sleepUntil(ctx, arrived+c.Latency)
	lag, err := c.check(ctx)
	// A lagging member answers late, with no more than it must have by then.
	if lag != nil && !serializable {
		c.sleepUntil(ctx, lag.Until)
		_, err = c.check(ctx)
	}
	return revisionAt(c.store().Revisions, arrived), err
}

func (c *modelConnection) Invoke(ctx context.Context, method string, request, reply any, _ ...grpc.CallOption) error {
	txn, isRead := request.(*pb.TxnRequest)
	if isRead && len(txn.Success) == 1 && txn.Success[0].GetRequestRange().CountOnly {
		c.count("probe")
	} else if isRead {
		c.count("read")
	}
	latest, err := c.ask(ctx, !isRead || txn.Success[0].GetRequestRange().Serializable)
	if err != nil {
		return err
	}
	switch request := request.(type) {
	case *pb.LeaseTimeToLiveRequest:
		for _, renewal := range c.store().Renewals {
			if renewal[0] <= c.now() && renewal[1] == request.ID {
				reply.(*pb.LeaseTimeToLiveResponse).TTL = (renewal[2] - c.now()) / 1000
			}
		}
	case *pb.TxnRequest:
		txn := reply.(*pb.TxnResponse)
		txn.Header = &pb.ResponseHeader{Revision: latest}
		for _, operation := range request.Success {
			found, err := c.read(operation.GetRequestRange(), latest)
			if err != nil {
				return err
			}
			txn.Responses = append(txn.Responses, &pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: found}})
		}
	}
	return nil
}

func (c *modelConnection) read(request *pb.RangeRequest, latest int64) (*pb.RangeResponse, error) {
	switch {
	case c.denies(request.Key):
		return nil, rpctypes.ErrPermissionDenied
	case request.Revision > latest:
		return nil, rpctypes.ErrFutureRev
	case request.Revision > 0 && request.Revision < revisionAt(c.store().Compactions, c.now()):
		return nil, rpctypes.ErrCompacted
	}
	kvs := c.store().changes(keyRange{string(request.Key), string(request.RangeEnd)}, 0, cmp.Or(request.Revision, latest))
	kvs = slices.DeleteFunc(kvs, func(kv *mvccpb.KeyValue) bool { return kv.Version == 0 })
	if request.CountOnly {
		return &pb.RangeResponse{Count: int64(len(kvs))}, nil
	}
	return &pb.RangeResponse{Count: int64(len(kvs)), Kvs: kvs}, nil
}

func (c *modelConnection) NewStream(ctx context.Context, _ *grpc.StreamDesc, _ string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	_, err := c.ask(ctx, true)
	return &modelStream{conn: c, ctx: ctx, opened: c.now(), watchers: map[int64]*modelWatcher{}, asked: make(chan struct{}, 1)}, err
}

type modelStream struct {
	grpc.ClientStream
	conn   *modelConnection
	ctx    context.Context
	opened int64
	asked  chan struct{}

	mu                   sync.Mutex
	watchers             map[int64]*modelWatcher
	created              []pb.WatchResponse
	progressDue, counted int64
}

// Watchers are not ordered among themselves, so each has its own delay.
type modelWatcher struct {
	keyRange
	first, delivered, ready, delay int64
}

func (s *modelStream) SendMsg(message any) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch request := message.(*pb.WatchRequest); {
	case request.GetCreateRequest() != nil:
		s.created = append(s.created, s.create(request.GetCreateRequest()))
	case request.GetCancelRequest() != nil:
		delete(s.watchers, request.GetCancelRequest().WatchId)
	case !s.conn.Proxy:
		s.conn.count("progress")
		s.progressDue = cmp.Or(s.progressDue, s.conn.arrival()+s.conn.Latency)
	}
	select {
	case s.asked <- struct{}{}:
	default:
	}
	return nil
}

func (s *modelStream) create(request *pb.WatchCreateRequest) pb.WatchResponse {
	c, id := s.conn, request.WatchId
	s.counted++
	w := &modelWatcher{keyRange{string(request.Key), string(request.RangeEnd)}, request.StartRevision, request.StartRevision - 1, c.now(), s.counted * 37 % 60}
	if c.Proxy {
		id, w.delay = s.counted-1, s.counted*3%7
	}
	switch {
	case c.denies(request.Key):
		return pb.WatchResponse{WatchId: -1, Canceled: true, CancelReason: rpctypes.ErrPermissionDenied.Error()}
	case slices.ContainsFunc(c.pastFaults(), func(f fault) bool { return f.Kind == "token" && s.opened < f.At }):
		return pb.WatchResponse{WatchId: -1, Canceled: true, CancelReason: rpctypes.ErrInvalidAuthToken.Error()}
	case w.first < revisionAt(c.store().Compactions, c.now()):
		return pb.WatchResponse{WatchId: id, Canceled: true, CompactRevision: 1}
	case w.first <= revisionAt(c.store().Revisions, c.now()):
		w.ready += catchUp
	}
	s.watchers[id] = w
	return pb.WatchResponse{WatchId: id, Created: true}
}

func (s *modelStream) RecvMsg(reply any) error {
	for {
		lag, err := s.conn.check(s.ctx)
		if err != nil {
			return err
		}
		found, wake := s.step(lag)
		if found != nil {
			*reply.(*pb.WatchResponse) = *found
			return nil
		}
		select {
		case <-s.ctx.Done():
		case <-s.asked:
		case <-time.After(time.Duration(wake-s.conn.now()) * time.Millisecond):
		}
	}
}

// step returns the next reply, or else the time at which there may be one.
func (s *modelStream) step(lag *fault) (*pb.WatchResponse, int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.created) > 0 {
		defer func() { s.created = s.created[1:] }()
		return &s.created[0], 0
	}
	c, now, store := s.conn, s.conn.now(), s.conn.store()
	visible := now - c.Latency
	if lag != nil {
		visible = min(visible, lag.At)
	}
	latest, areSynced, wakes := revisionAt(store.Revisions, visible), true, []int64{now + 1000, s.progressDue}
	for _, f := range c.Faults {
		wakes = append(wakes, f.At, f.Until)
	}
	hasQueuedEvents := false
	for _, id := range slices.Sorted(maps.Keys(s.watchers)) {
		w := s.watchers[id]
		if c.hasFault("slow watchers") {
			w.ready = now + catchUp
		}
		areSynced = areSynced && now >= w.ready && w.first <= latest
		hasQueuedEvents = hasQueuedEvents || areSynced && len(store.changes(w.keyRange, w.delivered, latest)) > 0
		if reached := revisionAt(store.Revisions, min(visible, now-c.Latency-w.delay)); now >= w.ready {
			reply := &pb.WatchResponse{WatchId: id}
			for _, kv := range store.changes(w.keyRange, w.delivered, reached) {
				reply.Events = append(reply.Events, &mvccpb.Event{Kv: kv})
			}
			if w.delivered = max(w.delivered, reached); len(reply.Events) > 0 {
				return reply, 0
			}
		}
		if next := upTo(store.Revisions, w.delivered, func(each [2]int64) int64 { return each[1] }); next < len(store.Revisions) {
			wakes = append(wakes, store.Revisions[next][0]+c.Latency+w.delay)
		}
		wakes = append(wakes, w.ready)
	}
	// The reply queues behind the events.
	if s.progressDue > 0 && s.progressDue <= now && !hasQueuedEvents {
		if s.progressDue = 0; areSynced {
			return &pb.WatchResponse{WatchId: -1, Header: &pb.ResponseHeader{Revision: latest}}, 0
		}
	}
	return nil, slices.Min(slices.DeleteFunc(wakes, func(wake int64) bool { return wake <= now }))
}
