# Routes for Traefik's etcd provider that go straight to the ready pods of labelled Services:
#
#   kubectl label service web traefik.example.com/host=shop.example.com
#   traefik --providers.etcd.endpoints=127.0.0.1:2379
#
# It is a label, because Kubernetes copies a Service's labels to its EndpointSlices. Requests go to the port
# named http, or else the first. Whoever can label a Service can claim any host, so add `namespaces:` if not
# all of them are trusted. ksr needs list and watch on endpointslices.discovery.k8s.io.

# No built-in reflectors. To keep them, copy the entry into your own file.
schemas: []

custom:
  - name: traefik-pods
    resource: endpointslices.discovery.k8s.io
    prefix: traefik/
    on-error: delete
    label-selector: traefik.example.com/host,kubernetes.io/service-name
    filter: object.addressType != "FQDN" && object.?ports.orValue([]) != []
    # Each slice of a Service gives the same router, which is no conflict. Traefik wants a number for each
    # server, and no slice knows the others, so the number is the address's text in hexadecimal. A 'p' is 70.
    entries: |
      cel.bind(id, object.metadata.namespace + "_" + object.metadata.labels["kubernetes.io/service-name"],
      cel.bind(port, (object.ports.filter(port, port.?name.orValue("") == "http") + object.ports)[0].port,
        object.?endpoints.orValue([]).filter(end, end.?conditions.ready.orValue(true)).map(end,
          cel.bind(ip, end.addresses[0], {
            "http/routers/" + id + "/rule": "Host(`" + object.metadata.labels["traefik.example.com/host"] + "`)",
            "http/routers/" + id + "/service": id,
            "http/services/" + id + "/loadbalancer/servers/" + "%x".format([ip.replace(".", "p").replace(":", "p")]) + "/url":
              "http://" + (ip.contains(":") ? "[" + ip + "]" : ip) + ":" + string(port)
          })
        )
      ))
