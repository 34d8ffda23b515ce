# ksr's settings: `ksr --config ksr.yaml`. Every field is optional, and flags and KSR_* variables override it.
# The lines that are in force show the defaults. Relative paths start at this file's folder.
# A duration has a unit: 500ms, 30s, 5m, 1h.

# The layouts to write: contiv (contiv-ksr's), v1 (ksr's own), or both.
schemas: [contiv]

# v1 keys are under <root>/v1/<cluster>/. Give each cluster that shares an etcd its own name.
root: /ksr
cluster: default
# etcd records which cluster its keys belong to, and ksr writes for no other. After rebuilding a cluster, give the
# new uid of its kube-system namespace here. ksr's refusal and `ksr check` both name it.
#accept-cluster-id: 3f1c9a52-7b0e-4d6a-9c58-0e2b7d41a6f3
# How v1 values are encoded: protobuf or json.
encoding: protobuf
# v1 values keep the annotations whose key starts with one of these.
annotations: []

# How often to compare with a fresh read of etcd.
resync-period: 5m

# Give one of the two lists, with full names. With include, a Role in each namespace is enough, and
# cluster-wide resources are off unless `resources` turns them on.
namespaces:
  #include: [shop, billing]
  exclude: []

# Each built-in reflector takes true, false, or selectors.
#   Both schemas: namespaces, nodes, pods, services, endpoints (off in v1), networkpolicies
#   contiv:       sfc-pods
#   v1:           endpointslices, servicecidrs, pods-by-node (off), firewall (off), addresses (off)
resources:
  #networkpolicies: false
  #pods: {label-selector: "tier=front", field-selector: "status.phase=Running"}

# Reflectors for any other resource, which write JSON. Each needs a name, a resource and a prefix.
custom:
  #-
    # Its name in `ksr get`, the status and the metrics.
    #name: widgets
    # The plural name and the API group.
    #resource: widgets.example.com
    # The API version. Without it, the one that the cluster prefers.
    #version: v1
    # ksr owns this prefix, and deletes whatever no object gives.
    #prefix: /widgets/
    # Take the prefix even if it already holds keys that ksr has never owned.
    #adopt: false
    # Share the prefix with other entries that say so, of any cluster. Each then touches only its own keys.
    #shared: false
    # A CEL expression. Objects for which it is false have no keys.
    #filter: has(object.spec.size)
    # A CEL map from keys to values, or a list of maps. Without it, the whole object at [<namespace>/]<name>.
    #entries: "{object.metadata.name: object.spec.size}"
    # What becomes of the keys of an object that fails: keep or delete.
    #on-error: keep
    # In place of `namespaces` above.
    #namespaces: {include: [shop]}
    # Applied by the API server.
    #label-selector: tier=front
    #field-selector: metadata.name!=test
    # Secrets are refused without this, since whoever reads etcd would see them.
    #allow-secrets: false
    # The limits on all of the entry's keys and values, and on what `entries` adds to the objects of one namespace.
    #max-size-mib: 256
    #max-growth-mib: 24
  #-
    #name: dns-services
    #resource: services
    #prefix: /skydns/
    # In place of filter and entries: the DNS records of services or endpointslices in this domain. See docs/dns.md.
    #dns-domain: cluster.local

addresses:
  # The labels to store with each address, by their whole keys, such as app.kubernetes.io/name.
  labels: []

firewall:
  # Enforce ClusterNetworkPolicies too. ksr must then be allowed to list and watch those, and nodes.
  cluster-policies: false
  # What tenants' policies may cost the firewall. A policy that is over a limit isolates its pods, and allows nothing.
  # docs/firewall.md explains each limit.
  limits:
    # These apply to each namespace.
    broad-selectors: 12
    selectors-per-label: 100
    matches: 20000
    matches-per-pod: 16
    ranges: 100000
    size-mib: 16
    # This applies to the labels of each pod and each namespace.
    labels: 500
    # These apply to all namespaces together.
    total-matches: 100000
    total-matches-per-pod: 24
    total-size-mib: 128
    # This applies to all ClusterNetworkPolicies together.
    cluster-broad-selectors: 64

kubernetes:
  # Without it: KUBECONFIG, the pod's service account, ~/.kube/config, /etc/kubernetes/admin.conf.
  #kubeconfig: kubeconfig
  # Without it, the kubeconfig's current context.
  #context: production
  # Requests per second toward the API server, and how many may go at once. Without these, the limits are
  # 50 and 100, or a tenth of the watches and three times the watches where that is more.
  #qps: 50
  #burst: 100

etcd:
  # host:port, http://host:port, https://host:port or unix:///path. Without a scheme, any TLS field below turns on TLS.
  endpoints: ["127.0.0.1:2379"]
  # The authority that signed etcd's certificate. Without it, the system's.
  #ca-file: ca.crt
  # A client certificate and its key, in PEM form.
  #cert-file: client.crt
  #key-file: client.key
  # Accept any certificate from etcd.
  #insecure-skip-tls-verify: false
  # The password comes from this file, from KSR_ETCD_PASSWORD, or from a `password:` field here.
  #user: ksr
  #password-file: etcd-password
  # How long to wait for a connection, and for the answer to a request.
  dial-timeout: 1s
  operation-timeout: 3s
  # The election's lease, in whole seconds: how long a standby waits for a leader that has crashed.
  lease: 5s
  # Compact the history of the whole etcd at this interval. Without it, never.
  #auto-compact: 10m
  # When etcd's quota is full, drop all its history, defragment it and end the alarm. Use it only on an etcd of one member
  # that nothing else writes to.
  reclaim-space: false
  # The most keys to write per second. 0 is no limit.
  writes-per-second: 0

# A port on which agents can read, but not write, an etcd that only ksr can reach. gateway.yaml explains its fields.
gateway:

# The admin port: probes, metrics and the status page.
http:
  # With no host, all addresses of both families.
  listen: ":9191"
  # Serve HTTPS with this certificate and key.
  #cert-file: server.crt
  #key-file: server.key
  # Demand a client certificate that one of these authorities signed.
  #client-ca-files: [ca.crt]
  # Demand one of these logins on every route, probes included.
  #basic-auth: ["monitor:change-me"]
  # Serve /debug/: CPU profile, forced resync, change of log level.
  debug-routes: false
  # The liveness probes fail when the engine has made no progress for this long.
  stall-timeout: 30s

log:
  # error, warn, info or debug.
  level: info
  # text or json.
  format: text
