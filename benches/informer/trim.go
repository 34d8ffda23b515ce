package main

import (
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// trim drops what no data plane reads, before an object is cached.
func trim(object any) (any, error) {
	if object, hasMetadata := object.(meta.Object); hasMetadata {
		object.SetManagedFields(nil)
		object.SetOwnerReferences(nil)
		object.SetAnnotations(nil)
		object.SetGenerateName("")
	}
	switch object := object.(type) {
	case *core.Pod:
		containers := make([]core.Container, len(object.Spec.Containers))
		for index, container := range object.Spec.Containers {
			containers[index] = core.Container{Name: container.Name, Ports: container.Ports}
		}
		spec, status := object.Spec, object.Status
		object.Spec = core.PodSpec{NodeName: spec.NodeName, HostNetwork: spec.HostNetwork, Containers: containers}
		object.Status = core.PodStatus{Phase: status.Phase, HostIP: status.HostIP, PodIP: status.PodIP, PodIPs: status.PodIPs}
	case *core.Node:
		object.Status = core.NodeStatus{Addresses: object.Status.Addresses, NodeInfo: object.Status.NodeInfo}
	}
	return object, nil
}
