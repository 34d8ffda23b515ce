# No image is published. Build deploy/Dockerfile, push it, and name it here.
image:
  repository: ksr
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One instance writes; the others stand by. More than one adds spreading and a PodDisruptionBudget.
replicas: 1

# ksr's own file, with its own field names. The chart adds etcd's address and credentials and the
# admin port, and derives the RBAC rules from schemas, resources, namespaces and custom.
config:
  schemas: [contiv]

etcd:
  # An existing etcd's members. With none, the chart runs the bundled one.
  endpoints: []
  tls:
    secretName: ""
    # The Secret's keys. Empty caKey to trust the image's authorities, or the other two to show no certificate.
    caKey: ca.crt
    certKey: tls.crt
    keyKey: tls.key
  auth:
    secretName: ""
    userKey: username
    passwordKey: password
  # For trials only: one member, no login, no TLS, and data that goes with its pod.
  bundled:
    image: rancher/mirrored-coreos-etcd:v3.5.16
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 512Mi}

serviceAccount:
  create: true
  name: "" # The release's full name.

rbac:
  create: true
  # Resources in config.custom that have no namespace. It matters only with a namespace list,
  # where the chart would otherwise grant them through Roles.
  clusterScoped: []
  # Adds a Role in kube-system that lets ksr read that namespace's uid, and so notice a wrong cluster.
  # It is needed only where ksr does not reflect namespaces, as with a namespace list.
  clusterIdentity: false

# The admin port: status page, probes and metrics.
port: 9191

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 384Mi}

# For a network plugin that needs ksr before pods have a network. The restricted level forbids it.
hostNetwork: false
# The user and group of every pod. Set it to null where the platform assigns them.
runAsUser: 65532
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}

monitoring:
  # These two need the Prometheus Operator's resource definitions.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    # Each alert links to an anchor of this page.
    runbookUrl: docs/runbook.md
  # A ConfigMap for Grafana's sidecar. One dashboard serves every release.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
