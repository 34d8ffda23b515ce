package ksr

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// etcd gives a watcher the id that is asked for. Its gRPC proxy counts from 0 instead.
const firstID = 1

// A stream has a watcher for each span. It does not use clientv3.Watcher, which would go on after a break as
// if the store were the same.
type stream struct {
	ctx   context.Context
	close context.CancelCauseFunc
	// viaProxy says that it answers no request for progress, and outlives the store behind it.
	viaProxy bool

	requests chan *pb.WatchRequest
	replies  chan *pb.WatchResponse
	// queue is sent while replies are read, because etcd takes no more from a client that does not read.
	queue       []*pb.WatchRequest
	watchers    map[int64]*span
	lastID      int64
	unconfirmed int
	// latestStart is the highest revision that a watcher starts at.
	latestStart int64
}

// A notice is a span's events, or with no span, the revision that all watchers have reached.
type notice struct {
	span  *span
	reply *pb.WatchResponse
}

func openStream(ctx context.Context, etcd *clientv3.Client, spans []*span) (*stream, error) {
	s := &stream{requests: make(chan *pb.WatchRequest), replies: make(chan *pb.WatchResponse), watchers: map[int64]*span{}}
	s.ctx, s.close = context.WithCancelCause(ctx)
	patience := time.AfterFunc(requestTimeout, func() { s.close(context.DeadlineExceeded) })
	defer patience.Stop()

	watch, err := pb.NewWatchClient(etcd.ActiveConnection()).Watch(s.ctx, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	var first *pb.WatchResponse
	if err == nil {
		// The next call gives the cause of a failure.
		_ = watch.Send(create(firstID, spans[0]))
		first, err = watch.Recv()
	}
	if err == nil {
		err = ending(first)
	}
	if err != nil {
		s.close(rpctypes.Error(err))
		return nil, context.Cause(s.ctx)
	}
	s.viaProxy, s.lastID, s.watchers[first.WatchId] = first.WatchId != firstID, first.WatchId, spans[0]
	s.latestStart = spans[0].cursor + 1
	for _, each := range spans[1:] {
		s.add(each)
	}
	go s.send(watch)
	go s.receive(watch)
	return s, nil
}

func (s *stream) send(watch pb.Watch_WatchClient) {
	for {
		select {
		case request := <-s.requests:
			// If the stream has broken, receive finds out why.
			_ = watch.Send(request)
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *stream) receive(watch pb.Watch_WatchClient) {
	for s.ctx.Err() == nil {
		reply, err := watch.Recv()
		if err != nil {
			s.close(rpctypes.Error(err))
			return
		}
		select {
		case s.replies <- reply:
		case <-s.ctx.Done():
		}
	}
}

func create(id int64, s *span) *pb.WatchRequest {
	s.heard = s.cursor
	request := &pb.WatchCreateRequest{WatchId: id, Key: []byte(s.start), RangeEnd: []byte(s.end), StartRevision: s.cursor + 1}
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}
}

func (s *stream) add(each *span) {
	s.latestStart = max(s.latestStart, each.cursor+1)
	s.lastID++
	s.unconfirmed++
	s.watchers[s.lastID], s.queue = each, append(s.queue, create(s.lastID, each))
}

// keepOnly cancels the watchers of all other spans.
func (s *stream) keepOnly(wanted func(*span) bool) {
	for id, each := range s.watchers {
		if !wanted(each) {
			delete(s.watchers, id)
			cancel := &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}
			s.queue = append(s.queue, &pb.WatchRequest{RequestUnion: cancel})
		}
	}
}

// requestProgress is ignored by etcd while a watcher is catching up.
func (s *stream) requestProgress() {
	request := &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}
	s.queue = append(s.queue, &pb.WatchRequest{RequestUnion: request})
}

// next gives nil at the deadline.
func (s *stream) next(deadline time.Time) (*notice, error) {
	timer := time.NewTimer(time.Until(deadline))
	defer timer.Stop()
	for {
		var requests chan *pb.WatchRequest
		var request *pb.WatchRequest
		if len(s.queue) > 0 {
			requests, request = s.requests, s.queue[0]
		}
		select {
		case <-s.ctx.Done():
			return nil, context.Cause(s.ctx)
		case <-timer.C:
			return nil, nil
		case requests <- request:
			s.queue = s.queue[1:]
		case reply := <-s.replies:
			each, isForAll := s.watchers[reply.WatchId], reply.WatchId == clientv3.InvalidWatchID
			switch err := ending(reply); {
			// A stream keeps the token that it was opened with.
			case slices.Contains(tokenErrors, err):
				return nil, errRestart
			case err != nil && (each != nil || isForAll):
				return nil, err
			case reply.Created:
				s.unconfirmed--
			// etcd holds back a watcher's events until it has confirmed it, and lets progress overtake them.
			case isForAll && s.unconfirmed == 0, each != nil && len(reply.Events) > 0:
				return &notice{each, reply}, nil
			}
		}
	}
}

var tokenErrors = []error{rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision, rpctypes.ErrUserEmpty}

func ending(reply *pb.WatchResponse) error {
	if reply.CompactRevision > 0 {
		return rpctypes.ErrCompacted
	} else if !reply.Canceled {
		return nil
	}
	for _, known := range append([]error{rpctypes.ErrPermissionDenied}, tokenErrors...) {
		if strings.Contains(reply.CancelReason, known.Error()) {
			return known
		}
	}
	return fmt.Errorf("a watch ended: %s", reply.CancelReason)
}
