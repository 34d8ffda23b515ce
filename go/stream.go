package ksr

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

const (
	// etcd gives a watcher the id that the client asks for. Its gRPC proxy counts from 0 instead, which reveals the proxy.
	firstID = 1
	// Each change to a role invalidates the token again, and such changes often come in a series.
	maxRenewals = 20
)

// A stream has a watcher for each key range. It does not use clientv3.Watcher, which would resume after a disconnect
// without checking that the store is still the same.
type stream struct {
	ctx      context.Context
	close    context.CancelCauseFunc
	watch    grpc.ClientStream
	viaProxy bool
	replies  chan *pb.WatchResponse
	// sent is closed when all requests so far have been sent.
	sent        chan struct{}
	ranges      map[int64]keyRange
	lastID      int64
	unconfirmed int
	// A progress request is repeated after this long at the earliest.
	shortestWait time.Duration
}

// openStream watches for changes after a revision. clientv3 logs in for every new stream, but etcd may revoke that
// token before the first watcher is created. Another stream then gets another token.
func openStream(ctx context.Context, conn connection, ranges []keyRange, revision int64) (s *stream, err error) {
	for range maxRenewals {
		s = &stream{replies: make(chan *pb.WatchResponse), sent: make(chan struct{})}
		s.ctx, s.close = context.WithCancelCause(ctx)
		if err = s.start(conn, ranges[0], revision); err == nil {
			s.amend(ranges, revision)
			return s, nil
		} else if s.close(err); !isTokenError(err) {
			break
		}
	}
	return nil, err
}

func (s *stream) start(conn connection, keys keyRange, revision int64) (err error) {
	if s.watch, err = conn.NewStream(s.ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, watchMethod); err != nil {
		return err
	}
	close(s.sent)
	s.send(create(firstID, keys, revision))
	go s.receive()
	select {
	case <-s.ctx.Done():
		return context.Cause(s.ctx)
	case first := <-s.replies:
		s.viaProxy, s.lastID, s.ranges = first.WatchId != firstID, first.WatchId, map[int64]keyRange{first.WatchId: keys}
		return watchError(first)
	}
}

func (s *stream) receive() {
	for s.ctx.Err() == nil {
		reply := &pb.WatchResponse{}
		if err := s.watch.RecvMsg(reply); err != nil {
			s.close(rpctypes.Error(err))
			return
		}
		select {
		case s.replies <- reply:
		case <-s.ctx.Done():
		}
	}
}

// send does not wait, because etcd stops accepting requests from a client that does not read the replies.
func (s *stream) send(requests ...*pb.WatchRequest) {
	earlier, sent := s.sent, make(chan struct{})
	s.sent = sent
	go func() {
		defer close(sent)
		<-earlier
		for _, request := range requests {
			// If the stream has broken, receive finds out why.
			_ = s.watch.SendMsg(request)
		}
	}()
}

func create(id int64, keys keyRange, revision int64) *pb.WatchRequest {
	request := &pb.WatchCreateRequest{WatchId: id, Key: []byte(keys.start), RangeEnd: []byte(keys.end), StartRevision: revision + 1}
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}
}

// amend adds and cancels watchers so that exactly these key ranges are watched. New watchers start after the revision.
func (s *stream) amend(ranges []keyRange, revision int64) {
	var requests []*pb.WatchRequest
	missing := map[keyRange]bool{}
	for _, keys := range ranges {
		missing[keys] = true
	}
	for id, keys := range s.ranges {
		if !missing[keys] {
			delete(s.ranges, id)
			requests = append(requests, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}})
		}
		delete(missing, keys)
	}
	for _, keys := range ranges {
		if missing[keys] {
			s.lastID++
			s.unconfirmed++
			s.shortestWait = shortestWait
			s.ranges[s.lastID], requests = keys, append(requests, create(s.lastID, keys, revision))
		}
	}
	s.send(requests...)
}

func (s *stream) requestProgress() {
	s.send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
}

// next returns one watcher's events, or a reply without events that says how far all watchers are. It returns nil at
// the deadline.
func (s *stream) next(deadline time.Time) (*pb.WatchResponse, error) {
	for timeout := time.After(time.Until(deadline)); ; {
		select {
		case <-s.ctx.Done():
			return nil, context.Cause(s.ctx)
		case <-timeout:
			return nil, nil
		case reply := <-s.replies:
			_, isWatched := s.ranges[reply.WatchId]
			switch err, isForAll := watchError(reply), reply.WatchId == clientv3.InvalidWatchID; {
			case err != nil && (isWatched || isForAll):
				return nil, err
			case reply.Created:
				s.unconfirmed--
			// etcd holds back a watcher's events until it has confirmed the watcher, and progress can overtake them.
			case isForAll && s.unconfirmed == 0:
				// Watchers that have caught up seldom fall behind again, so a missing reply now means a busy etcd.
				s.shortestWait = longestWait
				return reply, nil
			case isWatched && len(reply.Events) > 0:
				return reply, nil
			}
		}
	}
}

var tokenErrors = []error{rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision, rpctypes.ErrUserEmpty}

func isTokenError(err error) bool { return slices.Contains(tokenErrors, err) }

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
