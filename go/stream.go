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

// etcd gives a watcher the id that the client asks for. Its gRPC proxy counts from 0 instead, which reveals the proxy.
const firstID = 1

// Opening a stream renews the token at most this many times. Each change to a role can invalidate the token again, and
// such changes often come in a series.
const maxRenewals = 20

// A stream has a watcher for each mirror. It does not use clientv3.Watcher, which would resume after a disconnect
// without checking that the store is still the same.
type stream struct {
	ctx   context.Context
	close context.CancelCauseFunc
	// viaProxy says that the stream goes through etcd's gRPC proxy, which answers no progress request and keeps the
	// stream open when the store is replaced.
	viaProxy bool

	requests chan *pb.WatchRequest
	replies  chan *pb.WatchResponse
	// queue holds the requests that are not sent yet. Replies are read meanwhile, because etcd stops accepting requests
	// from a client that does not read.
	queue       []*pb.WatchRequest
	watchers    map[int64]*mirror
	lastID      int64
	unconfirmed int
	// latestStart is the highest revision that a watcher starts at.
	latestStart int64
}

// A notice carries the events of one mirror. If mirror is nil, it carries the revision that all watchers have reached.
type notice struct {
	mirror *mirror
	reply  *pb.WatchResponse
}

// openStream opens a stream with a watcher for each mirror. clientv3 logs in for every new stream, but etcd may revoke
// that token before the first watcher is created. Another stream then gets another token.
func openStream(ctx context.Context, etcd *clientv3.Client, mirrors []*mirror) (*stream, error) {
	began := time.Now()
	for renewals := 0; ; renewals++ {
		s, err := openStreamOnce(ctx, etcd, mirrors)
		if !slices.Contains(tokenErrors, err) || renewals == maxRenewals || time.Since(began) > requestTimeout {
			return s, err
		}
	}
}

func openStreamOnce(ctx context.Context, etcd *clientv3.Client, mirrors []*mirror) (*stream, error) {
	s := &stream{requests: make(chan *pb.WatchRequest), replies: make(chan *pb.WatchResponse), watchers: map[int64]*mirror{}}
	s.ctx, s.close = context.WithCancelCause(ctx)
	timeout := time.AfterFunc(requestTimeout, func() { s.close(context.DeadlineExceeded) })
	defer timeout.Stop()

	watch, err := pb.NewWatchClient(etcd.ActiveConnection()).Watch(s.ctx, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	var first *pb.WatchResponse
	if err == nil {
		// If Send fails, Recv returns the cause.
		_ = watch.Send(create(firstID, mirrors[0]))
		first, err = watch.Recv()
	}
	if err == nil {
		err = watchError(first)
	}
	if err != nil {
		s.close(rpctypes.Error(err))
		return nil, context.Cause(s.ctx)
	}
	s.viaProxy, s.lastID, s.watchers[first.WatchId] = first.WatchId != firstID, first.WatchId, mirrors[0]
	s.latestStart = mirrors[0].cursor + 1
	for _, each := range mirrors[1:] {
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

func create(id int64, m *mirror) *pb.WatchRequest {
	m.lastEvent = m.cursor
	request := &pb.WatchCreateRequest{WatchId: id, Key: []byte(m.start), RangeEnd: []byte(m.end), StartRevision: m.cursor + 1}
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}
}

func (s *stream) add(each *mirror) {
	s.latestStart = max(s.latestStart, each.cursor+1)
	s.lastID++
	s.unconfirmed++
	s.watchers[s.lastID], s.queue = each, append(s.queue, create(s.lastID, each))
}

// keepOnly cancels the watchers of the mirrors that are not wanted.
func (s *stream) keepOnly(wanted func(*mirror) bool) {
	for id, each := range s.watchers {
		if !wanted(each) {
			delete(s.watchers, id)
			cancel := &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}
			s.queue = append(s.queue, &pb.WatchRequest{RequestUnion: cancel})
		}
	}
}

// requestProgress queues a progress request. etcd ignores the request while a watcher is catching up.
func (s *stream) requestProgress() {
	request := &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}
	s.queue = append(s.queue, &pb.WatchRequest{RequestUnion: request})
}

// next returns the next notice, or nil at the deadline.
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
			switch err := watchError(reply); {
			// A stream keeps the token that it was opened with, so an expired token needs a new stream.
			case slices.Contains(tokenErrors, err):
				return nil, errRestart
			case err != nil && (each != nil || isForAll):
				return nil, err
			case reply.Created:
				s.unconfirmed--
			// etcd holds back a watcher's events until it has confirmed the watcher, and a progress notification can
			// overtake those events. So progress counts only when every watcher is confirmed.
			case isForAll && s.unconfirmed == 0, each != nil && len(reply.Events) > 0:
				return &notice{each, reply}, nil
			}
		}
	}
}

var tokenErrors = []error{rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision, rpctypes.ErrUserEmpty}

func watchError(reply *pb.WatchResponse) error {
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
