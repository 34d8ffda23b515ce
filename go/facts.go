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

// A fact is a question about a past revision, with a test that etcd's answer must pass unless the store was replaced.
// No fact reads an object's value. The revision 0 always means the latest.
type fact struct {
	question clientv3.Op
	holds    func(*pb.RangeResponse) bool
}

func (m *mirror) ask(revision int64, options ...clientv3.OpOption) clientv3.Op {
	return clientv3.OpGet(m.start, append(options, clientv3.WithRange(m.end), clientv3.WithRev(revision))...)
}

func (m *mirror) countFact(revision int64) fact {
	count := int64(len(m.keys))
	return fact{m.ask(revision, clientv3.WithCountOnly()), func(r *pb.RangeResponse) bool { return r.Count == count }}
}

func (m *mirror) keyFact(key string, revision int64) fact {
	expected := m.modRevision(key)
	return fact{clientv3.OpGet(key, clientv3.WithRev(revision), clientv3.WithKeysOnly()), func(r *pb.RangeResponse) bool {
		return len(r.Kvs) == 0 && expected == 0 || len(r.Kvs) == 1 && r.Kvs[0].ModRevision == expected
	}}
}

// sampleFact returns a fact that costs etcd the same for a key range of any size. For markers, it compares the values
// too, because markers are few and a small store can be refilled at exactly the same revisions.
func (m *mirror) sampleFact(revision int64) fact {
	if m.scope != nil && m.latest != "" {
		return m.keyFact(m.latest, revision)
	} else if m.scope != nil {
		return m.countFact(revision)
	}
	expected := maps.Clone(m.keys)
	return fact{m.ask(revision), func(r *pb.RangeResponse) bool {
		found := contents{}
		for _, kv := range r.Kvs {
			found[string(kv.Key)] = kv
		}
		return sameContents(found, expected)
	}}
}

// quietFacts returns the facts that hold if the key range has not changed between the cursor and the revision. etcd
// must load the whole range to answer them.
func (m *mirror) quietFacts(revision int64) []fact {
	if m.cursor >= revision {
		return nil
	}
	later := m.ask(revision, clientv3.WithMinModRev(m.cursor+1), clientv3.WithKeysOnly(), clientv3.WithLimit(1))
	return []fact{m.countFact(revision), {later, func(r *pb.RangeResponse) bool { return len(r.Kvs) == 0 }}}
}

func sameContents(a, b contents) bool {
	return maps.EqualFunc(a, b, func(a, b *mvccpb.KeyValue) bool {
		return a.ModRevision == b.ModRevision && bytes.Equal(a.Value, b.Value)
	})
}

// askAll retries on a few etcd members. clientv3 does that for a read, but not for a transaction.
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

// check reports whether all the facts hold. It also returns the store's revision, unless facts is empty.
func check(ctx context.Context, etcd clientv3.KV, facts []fact) (hold bool, revision int64, err error) {
	// By default, etcd allows 128 operations in a transaction.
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
