# Kubernetes' DNS names for services, under /skydns/, for CoreDNS's etcd plugin:
#
#   . {
#       etcd cluster.local in-addr.arpa ip6.arpa {
#           endpoint http://127.0.0.1:2379
#       }
#   }
#
# Run it in several clusters, each with its own --cluster, and a name answers with the addresses of all.
# The plugin answers a name with every key under its path, so each record has a last part of its own.
# Clusters that have the same SRV record give it the same key, so that it is answered once.
# ksr needs list and watch on services and on endpointslices.discovery.k8s.io.

# No built-in reflectors. To keep them, copy the entries into your own file.
schemas: []

custom:
  # A, AAAA, SRV and PTR for a service with a cluster IP, and CNAME for one with an external name.
  - name: dns-services
    resource: services
    prefix: /skydns/
    shared: true
    on-error: delete
    filter: object.spec.?clusterIP.orValue("") != "None"
    entries: |
      cel.bind(name, object.metadata.name + "." + object.metadata.namespace + ".svc.cluster.local",
      cel.bind(path, name.split(".").reverse().join("/"),
        object.spec.?type.orValue("") == "ExternalName" ? [{path: {"host": object.spec.externalName, "ttl": 5}}] :

        object.spec.?clusterIPs.orValue([object.spec.clusterIP]).map(ip, {
          path + "/" + cluster + "-" + ip.replace(".", "-").replace(":", "-"): {"host": ip, "ttl": 5},
          dns.reverseName(ip).split(".").reverse().join("/"): {"host": name, "ttl": 5}
        })
        + object.spec.?ports.orValue([]).filter(port, port.?name.orValue("") != "").map(port, {
          path + "/_" + port.?protocol.orValue("TCP").lowerAscii() + "/_" + port.name + "/" + string(port.port):
            {"host": name, "port": port.port, "ttl": 5}
        })
        + (name == "kubernetes.default.svc.cluster.local" ? [{"local/cluster/dns-version": {"text": "1.1.0"}}] : [])
      ))

  # The same for the ready endpoints of a headless service. One with no host name is named after its address.
  - name: dns-endpoints
    resource: endpointslices.discovery.k8s.io
    prefix: /skydns/
    shared: true
    on-error: delete
    # Kubernetes' controller puts both labels on the slices of a headless service.
    label-selector: service.kubernetes.io/headless,kubernetes.io/service-name
    filter: object.addressType != "FQDN"
    entries: |
      cel.bind(name, object.metadata.labels["kubernetes.io/service-name"] + "." + object.metadata.namespace + ".svc.cluster.local",
      cel.bind(path, name.split(".").reverse().join("/"),
      cel.bind(ports, object.?ports.orValue([]).filter(port, port.?name.orValue("") != "" && has(port.port)).map(port, {
          "path": path + "/_" + port.?protocol.orValue("TCP").lowerAscii() + "/_" + port.name + "/" + string(port.port) + "-",
          "number": port.port
        }),
        object.?endpoints.orValue([]).filter(end, end.?conditions.ready.orValue(true)).map(end, end.addresses.map(ip,
          cel.bind(dashed, ip.replace(".", "-").replace(":", "-"),
          cel.bind(host, end.?hostname.orValue(dashed),
          cel.bind(target, host + "." + name,
            [{
              path + "/" + host + "/" + cluster + "-" + dashed: {"host": ip, "ttl": 5},
              dns.reverseName(ip).split(".").reverse().join("/"): {"host": target, "ttl": 5}
            }]
            + ports.map(port, {port.path + host: {"host": target, "port": port.number, "ttl": 5}})
          )))
        )).flatten(2)
      )))
