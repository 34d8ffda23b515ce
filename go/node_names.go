package ksr

import (
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// checkNodeNames warns about a node that the cluster does not have, whose view would otherwise look current and empty.
// It checks each node once. Only a node without keys of its own costs a read.
func (a *attempt) checkNodeNames() error {
	for node, ranges := range a.uncheckedNodes {
		if !slices.ContainsFunc(ranges, a.hasKeyIn) {
			if err := a.checkNodeName(node); err != nil {
				return err
			}
		}
		delete(a.uncheckedNodes, node)
	}
	return nil
}

func (a *attempt) checkNodeName(node string) error {
	prefix := a.clusterPrefix(a.cluster)
	asked := requests([]keyRange{oneKey(prefix + "nodes/" + node), oneKey(prefix + "status/nodes/complete")})
	answers, _, err := query(a.ctx, a.conn, asked, 0, a.confirm)
	if err != nil && !errors.Is(err, rpctypes.ErrPermissionDenied) {
		return err
	}
	has := func(i int) bool { return err == nil && answers[i].Count > 0 }
	switch hasNode, areComplete := has(0), has(1); {
	case hasNode:
	case areComplete:
		a.log.Warn("ksr: the cluster has no node of this name; check the node's name", "cluster", a.cluster, "node", node)
	default:
		a.log.Warn("ksr: the cluster has no pod on a node of this name, and its nodes cannot be read; check the node's name",
			"cluster", a.cluster, "node", node)
	}
	return nil
}

func (m *mirror) hasKeyIn(keys keyRange) bool {
	for _, p := range m.parts {
		if p.contains(keys.start) {
			for key := range p.keys {
				if keys.contains(key) {
					return true
				}
			}
		}
	}
	return false
}
