apiVersion: v2
name: ksr
description: Keeps an etcd key space equal to a Kubernetes cluster, for data-plane agents
type: application
version: 0.1.0
appVersion: 0.1.0
