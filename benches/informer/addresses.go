package main

import (
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
)

const (
	byAddress = "address"
	zoneLabel = "topology.kubernetes.io/zone"
	hashLabel = "pod-template-hash"
)

// trimToOwner keeps only what ksr's keys of addresses are made from. Like ksr, it needs no watch on ReplicaSets.
func trimToOwner(object any) (any, error) {
	switch object := object.(type) {
	case *core.Pod:
		isOther := func(condition core.PodCondition) bool {
			return condition.Type != core.PodReadyToStartContainers && condition.Type != core.PodReady
		}
		conditions := slices.Clone(slices.DeleteFunc(object.Status.Conditions, isOther))
		spec := core.PodSpec{NodeName: object.Spec.NodeName, HostNetwork: object.Spec.HostNetwork, ServiceAccountName: object.Spec.ServiceAccountName}
		status := core.PodStatus{Phase: object.Status.Phase, PodIPs: object.Status.PodIPs, Conditions: conditions}
		*object = core.Pod{ObjectMeta: identity(object, ""), Spec: spec, Status: status}
	case *core.Service:
		spec := core.ServiceSpec{ClusterIPs: object.Spec.ClusterIPs, ExternalIPs: object.Spec.ExternalIPs}
		*object = core.Service{ObjectMeta: identity(object, ""), Spec: spec, Status: object.Status}
	case *core.Node:
		*object = core.Node{ObjectMeta: identity(object, zoneLabel), Status: core.NodeStatus{Addresses: object.Status.Addresses}}
	}
	return object, nil
}

func identity(object meta.Object, label string) meta.ObjectMeta {
	kept := meta.ObjectMeta{
		Name: object.GetName(), Namespace: object.GetNamespace(), UID: object.GetUID(), ResourceVersion: object.GetResourceVersion(),
		CreationTimestamp: object.GetCreationTimestamp(), DeletionTimestamp: object.GetDeletionTimestamp(),
	}
	if value, exists := object.GetLabels()[label]; exists {
		kept.Labels = map[string]string{label: value}
	}
	if owner := meta.GetControllerOfNoCopy(object); owner != nil {
		workload := meta.OwnerReference{Kind: owner.Kind, Name: owner.Name, Controller: owner.Controller}
		if name, hasHash := strings.CutSuffix(owner.Name, "-"+object.GetLabels()[hashLabel]); hasHash && owner.Kind == "ReplicaSet" {
			workload.Kind, workload.Name = "Deployment", name
		}
		kept.OwnerReferences = []meta.OwnerReference{workload}
	}
	return kept
}

func addressesOf(object any) (addresses []string, _ error) {
	switch object := object.(type) {
	case *core.Pod:
		for _, each := range object.Status.PodIPs {
			if !object.Spec.HostNetwork {
				addresses = append(addresses, each.IP)
			}
		}
	case *core.Service:
		addresses = slices.Concat(object.Spec.ClusterIPs, object.Spec.ExternalIPs)
	case *core.Node:
		for _, each := range object.Status.Addresses {
			addresses = append(addresses, each.Address)
		}
	}
	return addresses, nil
}

// printOwner prints the same line as the benchmark's agent on ksr.
func printOwner(caches map[string]cache.Indexer, address string) error {
	for _, objects := range caches {
		found, err := objects.ByIndex(byAddress, address)
		if err != nil {
			return err
		}
		for _, object := range found {
			var node, zone, account, workload string
			switch object := object.(type) {
			case *core.Pod:
				node, account = object.Spec.NodeName, object.Spec.ServiceAccountName
			case *core.Node:
				node = object.Name
			}
			if found, exists, _ := caches["nodes"].GetByKey(node); exists {
				zone = found.(*core.Node).Labels[zoneLabel]
			}
			metadata := object.(meta.Object)
			if owner := meta.GetControllerOfNoCopy(metadata); owner != nil {
				workload = owner.Name
			}
			fmt.Println("owner", address, metadata.GetNamespace(), metadata.GetName(), metadata.GetUID(), node, zone, workload, account)
		}
	}
	return nil
}
