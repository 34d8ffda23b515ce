// Package ksr reads the objects that ksr, the Kubernetes State Reflector, keeps in etcd.
//
// [Dial] connects to etcd. [Follow] returns a [View], which delivers several kinds as one state at one etcd revision, and then batches of
// changes. A view keeps its objects through disconnects, compactions, wipes and restores, and reports when they may be
// out of date. [Backends] computes a load balancer's front ends and back ends from a view, and [Firewall] holds a
// node's network policy. The package ksrtest gives an agent's tests real views with no server.
//
// One revision of etcd is not one moment in Kubernetes. Each kind reaches etcd independently, so an endpoint slice may
// name a pod that the view does not have yet.
package ksr
