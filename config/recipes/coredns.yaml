# Kubernetes' DNS names for services, under /skydns/, for CoreDNS's etcd plugin:
#
#   . {
#       etcd cluster.local in-addr.arpa ip6.arpa {
#           endpoint http://127.0.0.1:2379
#       }
#       cache 5
#   }
#
# Run it in several clusters, each with its own --cluster, and a name answers with the addresses of all.
# ksr needs list and watch on services and on endpointslices.discovery.k8s.io. docs/dns.md has the rest.

# No built-in reflectors. To keep them, copy the entries into your own file.
schemas: []

custom:
  # The records of cluster IPs and external names.
  - name: dns-services
    resource: services
    dns-domain: cluster.local
    prefix: /skydns/
    shared: true
    on-error: delete
    max-growth-mib: 64

  # The records of ready endpoints, which are also what a headless service answers with.
  - name: dns-endpoints
    resource: endpointslices.discovery.k8s.io
    dns-domain: cluster.local
    prefix: /skydns/
    shared: true
    on-error: delete
    # This is room for about 40,000 endpoints with one port in one namespace, and 170,000 in all.
    max-growth-mib: 128
    max-size-mib: 512
