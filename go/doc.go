// Package ksr reads what ksr, the Kubernetes State Reflector, keeps in etcd.
//
// [Follow] gives a [View]: several kinds as one state at one etcd revision, and then batches of changes.
// It keeps its objects through disconnects, compactions, wipes and restores, and says when they may be out
// of date. [Backends] turns a view into a load balancer's answers, and [Firewall] holds a node's network
// policy.
//
// One revision of etcd is not one moment in Kubernetes. Each kind reaches etcd on its own, so a slice may
// name a pod that the view does not have yet.
package ksr
