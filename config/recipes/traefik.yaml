# Routes for Traefik's etcd provider, from annotated Services:
#
#   kubectl annotate service web traefik.example.com/host=shop.example.com
#   traefik --providers.etcd.endpoints=127.0.0.1:2379
#
# Requests for that host go to the Service's cluster IP and first port. Whoever can annotate a
# Service can claim any host, so add `namespaces:` if not all of them are trusted.

# No built-in reflectors. To keep them, copy the entry into your own file.
schemas: []

custom:
  - name: traefik
    resource: services
    # Traefik's default root key has no leading slash.
    prefix: traefik/
    # The pattern keeps an annotation from adding to the rule that it is quoted in.
    filter: |
      object.metadata.?annotations[?"traefik.example.com/host"].orValue("").matches("^[a-z0-9][a-z0-9.-]*$")
        && !(object.spec.?clusterIP.orValue("") in ["", "None"])
    # No name has a '_', so two Services never share an id.
    entries: |
      cel.bind(id, object.metadata.namespace + "_" + object.metadata.name,
      cel.bind(ip, object.spec.clusterIP, {
        "http/routers/" + id + "/rule": "Host(`" + object.metadata.annotations["traefik.example.com/host"] + "`)",
        "http/routers/" + id + "/service": id,
        "http/services/" + id + "/loadbalancer/servers/0/url":
          "http://" + (ip.contains(":") ? "[" + ip + "]" : ip) + ":" + string(object.spec.ports[0].port)
      }))
