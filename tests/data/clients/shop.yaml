# The tests of both clients preview this file. The pod shop/db admits the pod shop/web to its port.
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: db, labels: {app: db}}
spec:
  nodeName: n1
  containers: [{name: db, image: db, ports: [{name: sql, containerPort: 5432}]}]
status: {podIP: 10.1.1.6}
---
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: web, labels: {app: web}}
spec:
  nodeName: n2
  containers: [{name: web, image: web}]
status: {podIP: 10.1.1.5}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {namespace: shop, name: db}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: sql}]}]
