# No image is published. Build deploy/Dockerfile, push it, and name it here.
image:
  repository: ksr
  tag: "" # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One instance writes, and the others stand by. With etcd.perReplica there are at least two, and each writes its own etcd.
# With more than one, the chart spreads the pods and adds a PodDisruptionBudget.
replicas: 1

# This is ksr's configuration file, with ksr's field names. The chart adds etcd's address, etcd's credentials and the
# admin port. It derives the RBAC rules from schemas, resources, namespaces and custom.
config:
  schemas: [contiv]

etcd:
  # This gives each replica an etcd of its own, which agents can read but not write. It implies the v1 schema.
  perReplica:
    enabled: false
    image: gcr.io/etcd-development/etcd:v3.5.30
    # The chart puts the Secret <full name>-agent into these namespaces too. They must exist.
    agentNamespaces: []
    # Give the agents' Service a fixed address if they must reach it without the cluster's DNS.
    clusterIP: ""
    # Name an issuer to have cert-manager make the certificates. Otherwise the chart makes them.
    issuer:
      name: ""
      kind: Issuer
      group: cert-manager.io
    # These take the place of `resources`. The limits let one replica carry 5,000 Rust agents; docs/performance.md has
    # requests for a fleet of that size.
    resources:
      ksr:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 1Gi}
      etcd:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 2Gi}
  # List the members of an existing etcd here. With neither this nor perReplica, the chart runs the bundled etcd.
  endpoints: []
  tls:
    secretName: ""
    # These name the Secret's keys. Set caKey to "" to trust the image's CA certificates. Set the other two to "" to
    # send no client certificate.
    caKey: ca.crt
    certKey: tls.crt
    keyKey: tls.key
  auth:
    secretName: ""
    userKey: username
    passwordKey: password
  # The bundled etcd has one member. Without persistence and tls, it is for trials only.
  bundled:
    image: docker.io/rancher/mirrored-coreos-etcd:v3.5.16
    # etcd keeps this much history.
    compaction: 10m
    persistence:
      enabled: false
      size: 4Gi
      storageClassName: "" # The default is the cluster's default class.
    tls:
      # This Secret holds ca.crt, tls.crt and tls.key for the name of etcd's Service. Every client then needs a
      # certificate that ca.crt signed, so etcd.tls.secretName must name ksr's certificate.
      secretName: ""
    # With tls, only ksr's certificate can write, unless this is true or config.schemas has contiv.
    agentsMayWrite: false
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 512Mi}

serviceAccount:
  create: true
  name: "" # The default is the release's full name.

rbac:
  create: true
  # List the cluster-scoped resources of config.custom here. This matters only with a namespace list, where the chart
  # would otherwise grant them through Roles.
  clusterScoped: []
  # Adds a Role in kube-system that lets ksr read that namespace's uid, and so notice a wrong cluster.
  # It is needed only where ksr does not reflect namespaces, as with a namespace list.
  clusterIdentity: false

# The admin port serves the status page, the probes and the metrics. etcd.perReplica also uses the next port, and the
# bundled etcd uses the next three if it is on the host's network.
port: 9191
tls:
  # Name a Secret with tls.crt and tls.key to serve the admin port over HTTPS.
  secretName: ""

# The policy admits only the peers below. Each list has the form of a NetworkPolicy's `from`. Outgoing traffic is not
# limited.
networkPolicy:
  enabled: false
  # These peers may reach the admin port. Prometheus is a typical one.
  adminFrom: []
  # These peers, usually the agents, may reach the etcd that the chart runs. ksr always may.
  etcdFrom: []

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 384Mi}

# Set this to true if pods have no network until ksr runs, as behind a firewall agent that closes unknown pods. The
# restricted Pod Security level forbids it. If it is null, it is on only with both etcd.perReplica and the firewall.
hostNetwork: null
# Leave this empty to use the cluster's DNS. Set Default, which uses the node's DNS, if ksr must start before the
# cluster's DNS can.
dnsPolicy: ""
# Every pod runs with this user and group. Set it to null where the platform assigns them.
runAsUser: 65532
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
# These are added to ksr's container and pod unchanged.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

monitoring:
  # These two need the Prometheus Operator's resource definitions.
  serviceMonitor:
    enabled: false
    interval: 30s
    # With tls.secretName, Prometheus trusts that Secret's ca.crt for the Service's name, unless you set this.
    tlsConfig: {}
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    # Each alert links to an anchor of this page.
    runbookUrl: docs/runbook.md
  # This adds a ConfigMap for Grafana's sidecar. One dashboard serves every release.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
