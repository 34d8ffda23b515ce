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
  # One member. Without persistence and tls, it is for trials only.
  bundled:
    image: docker.io/rancher/mirrored-coreos-etcd:v3.5.16
    # How much history it keeps.
    compaction: 10m
    persistence:
      enabled: false
      size: 4Gi
      storageClassName: "" # The cluster's default.
    tls:
      # ca.crt, tls.crt and tls.key, for its Service's name. Every client then needs a certificate
      # that ca.crt signed, so etcd.tls.secretName must name ksr's.
      secretName: ""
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
tls:
  # tls.crt and tls.key, to serve that port over HTTPS.
  secretName: ""

# Admits only the peers below, each a list as in a NetworkPolicy's `from`. Outgoing traffic is not limited.
networkPolicy:
  enabled: false
  # To the admin port, such as Prometheus.
  adminFrom: []
  # To the bundled etcd, besides ksr: the agents.
  etcdFrom: []

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 384Mi}

# For a network plugin that needs ksr before pods have a network. The restricted level forbids it.
hostNetwork: false
# Empty for the cluster's DNS. Use Default, which is the node's, where ksr must start before that can.
dnsPolicy: ""
# The user and group of every pod. Set it to null where the platform assigns them.
runAsUser: 65532
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
# Added to ksr's container and pod as they are.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

monitoring:
  # These two need the Prometheus Operator's resource definitions.
  serviceMonitor:
    enabled: false
    interval: 30s
    # With tls.secretName, it trusts that Secret's ca.crt for the Service's name, unless this says otherwise.
    tlsConfig: {}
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
