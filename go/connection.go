package ksr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
)

const (
	rangeMethod      = "/etcdserverpb.KV/Range"
	txnMethod        = "/etcdserverpb.KV/Txn"
	watchMethod      = "/etcdserverpb.Watch/Watch"
	timeToLiveMethod = "/etcdserverpb.Lease/LeaseTimeToLive"
	// This is etcd's default limit on the operations in a transaction. The batch is halved if etcd refuses it.
	maxOperations = 128
	// Most sets of peers fit in the first page.
	firstPageKeys = 256
	pageBytes     = 2 << 20
)

// A connection leads to one member. Every request fails once it has broken.
type connection interface {
	grpc.ClientConnInterface
	Close() error
}

// gRPC reconnects by itself, and the address may then lead to another store. A pinned connection refuses such answers.
type pinned struct {
	*grpc.ClientConn
	localAddress string
}

// dial opens a connection with the client's settings. The client's own would send each call to another member.
func dial(ctx context.Context, etcd *clientv3.Client, endpoint string) (connection, error) {
	conn, err := etcd.Dial(endpoint)
	if err != nil {
		return nil, err
	}
	// clientv3 logs in again for each stream. A restored etcd would never answer the old token.
	if etcd.Username != "" {
		etcd.ActiveConnection().ResetConnectBackoff()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		_, err = pb.NewWatchClient(conn).Watch(ctx)
	}
	return &pinned{ClientConn: conn}, rpctypes.Error(err)
}

func (c *pinned) Invoke(ctx context.Context, method string, request, reply any, _ ...grpc.CallOption) error {
	var from peer.Peer
	err := c.ClientConn.Invoke(ctx, method, request, reply, grpc.Peer(&from), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err == nil && c.localAddress == "" {
		c.localAddress = fmt.Sprint(from.LocalAddr)
	}
	return cmp.Or(rpctypes.Error(err), c.check(&from))
}

func (c *pinned) NewStream(ctx context.Context, kind *grpc.StreamDesc, method string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := c.ClientConn.NewStream(ctx, kind, method, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return nil, rpctypes.Error(err)
	}
	from, _ := peer.FromContext(stream.Context())
	return stream, c.check(from)
}

func (c *pinned) check(from *peer.Peer) error {
	if from == nil || fmt.Sprint(from.LocalAddr) != c.localAddress {
		return errors.New("the connection was lost")
	}
	return nil
}

func (r keyRange) request() *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(r.start), RangeEnd: []byte(r.end), Limit: firstPageKeys}
}

// query answers all requests at one revision, where 0 means the latest. It sends many in each transaction, and reads
// large answers in pages. It returns the answers and the revision that it read, and calls answered for each page.
func query(ctx context.Context, conn connection, requests []*pb.RangeRequest, revision int64, answered func(sent time.Time)) ([]*pb.RangeResponse, int64, error) {
	type page struct{ index, estimatedBytes int }
	var pages []page
	for index := range requests {
		pages = append(pages, page{index, 0})
	}
	answers := make([]*pb.RangeResponse, len(requests))
	for batchSize := maxOperations; len(pages) > 0; {
		var txn pb.TxnRequest
		for i, bytes := 0, 0; i < min(batchSize, len(pages)) && bytes < pageBytes/2; i++ {
			request := requests[pages[i].index]
			request.Revision, bytes = revision, bytes+pages[i].estimatedBytes
			txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: request}})
		}
		var reply pb.TxnResponse
		sent := time.Now()
		switch err := conn.Invoke(ctx, txnMethod, &txn, &reply); {
		case errors.Is(err, rpctypes.ErrTooManyOps) && len(txn.Success) > 1:
			batchSize = len(txn.Success) / 2
			continue
		case errors.Is(err, rpctypes.ErrTimeout), errors.Is(err, rpctypes.ErrLeaderChanged):
			continue
		case err != nil:
			return nil, 0, err
		case len(reply.Responses) != len(txn.Success):
			return nil, 0, errors.New("etcd left a read unanswered")
		}
		answered(sent)
		revision = cmp.Or(revision, reply.GetHeader().GetRevision())
		for _, response := range reply.Responses {
			index, found := pages[0].index, cmp.Or(response.GetResponseRange(), &pb.RangeResponse{})
			if pages = pages[1:]; answers[index] == nil {
				answers[index] = found
			} else {
				answers[index].Kvs = append(answers[index].Kvs, found.Kvs...)
			}
			if found.More && len(found.Kvs) > 0 {
				request, bytesPerKey := requests[index], found.Size()/len(found.Kvs)
				request.Key = fmt.Appendf(nil, "%s\x00", found.Kvs[len(found.Kvs)-1].Key)
				request.Limit = int64(min(1+pageBytes/bytesPerKey, 10_000))
				pages = append(pages, page{index, bytesPerKey * int(min(request.Limit, found.Count))})
			}
		}
	}
	return answers, revision, nil
}
