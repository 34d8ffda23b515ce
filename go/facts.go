package ksr

import (
	"bytes"
	"context"
	"errors"
	"maps"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A fact is a question about etcd's past that reads no object, and the answer of the store that was followed.
// In all of them, the revision 0 is the latest.
type fact struct {
	question clientv3.Op
	holds    func(*pb.RangeResponse) bool
}

func (s *span) ask(revision int64, options ...clientv3.OpOption) clientv3.Op {
	return clientv3.OpGet(s.start, append(options, clientv3.WithRange(s.end), clientv3.WithRev(revision))...)
}

func (s *span) countFact(revision int64) fact {
	count := int64(len(s.keys))
	return fact{s.ask(revision, clientv3.WithCountOnly()), func(r *pb.RangeResponse) bool { return r.Count == count }}
}

func (s *span) keyFact(key string, revision int64) fact {
	expected := s.modRevision(key)
	return fact{clientv3.OpGet(key, clientv3.WithRev(revision), clientv3.WithKeysOnly()), func(r *pb.RangeResponse) bool {
		return len(r.Kvs) == 0 && expected == 0 || len(r.Kvs) == 1 && r.Kvs[0].ModRevision == expected
	}}
}

// sampleFact costs etcd the same for any span. Markers are few, and a small store can be refilled at the very
// same revisions, so their values are compared too.
func (s *span) sampleFact(revision int64) fact {
	if s.scope != nil && s.latest != "" {
		return s.keyFact(s.latest, revision)
	} else if s.scope != nil {
		return s.countFact(revision)
	}
	expected := maps.Clone(s.keys)
	return fact{s.ask(revision), func(r *pb.RangeResponse) bool {
		found := contents{}
		for _, kv := range r.Kvs {
			found[string(kv.Key)] = kv
		}
		return sameContents(found, expected)
	}}
}

// quietFacts hold if nothing has happened between the cursor and the revision. etcd must load the span.
func (s *span) quietFacts(revision int64) []fact {
	if s.cursor >= revision {
		return nil
	}
	later := s.ask(revision, clientv3.WithMinModRev(s.cursor+1), clientv3.WithKeysOnly(), clientv3.WithLimit(1))
	return []fact{s.countFact(revision), {later, func(r *pb.RangeResponse) bool { return len(r.Kvs) == 0 }}}
}

func sameContents(a, b contents) bool {
	return maps.EqualFunc(a, b, func(a, b *mvccpb.KeyValue) bool {
		return a.ModRevision == b.ModRevision && bytes.Equal(a.Value, b.Value)
	})
}

// askAll tries a few members. clientv3 does that for a read, but not for a transaction.
func askAll(ctx context.Context, etcd clientv3.KV, questions []clientv3.Op) (reply *clientv3.TxnResponse, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for range 5 {
		reply, err = etcd.Txn(ctx).Then(questions...).Commit()
		if !errors.Is(err, rpctypes.ErrNoLeader) && status.Code(err) != codes.Unavailable {
			break
		}
	}
	return reply, err
}

// check reports whether all the facts hold, and gives the store's revision if there were any.
func check(ctx context.Context, etcd clientv3.KV, facts []fact) (hold bool, revision int64, err error) {
	// etcd's default limit on a transaction.
	for atOnce := 128; len(facts) > 0; {
		var questions []clientv3.Op
		for _, each := range facts[:min(atOnce, len(facts))] {
			questions = append(questions, each.question)
		}
		reply, err := askAll(ctx, etcd, questions)
		if errors.Is(err, rpctypes.ErrTooManyOps) && len(questions) > 1 {
			atOnce = len(questions) / 2
			continue
		} else if err != nil {
			return false, 0, err
		}
		for i := range questions {
			if i >= len(reply.Responses) || !facts[i].holds(reply.Responses[i].GetResponseRange()) {
				return false, reply.Header.Revision, nil
			}
		}
		facts, revision = facts[len(questions):], reply.Header.Revision
	}
	return true, revision, nil
}
