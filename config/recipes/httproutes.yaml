# Gateway API HTTPRoutes, each as JSON at /gateway/httproutes/<namespace>/<name>.
# ksr needs list and watch on httproutes.gateway.networking.k8s.io, and waits until they are installed.

# No built-in reflectors. To keep them, copy the entry into your own file.
schemas: []

custom:
  - name: httproutes
    resource: httproutes.gateway.networking.k8s.io
    # Readers parse one shape, whichever version the cluster prefers.
    version: v1
    prefix: /gateway/httproutes/
    # The spec alone, so that a controller's status updates wake no reader.
    entries: '{object.metadata.namespace + "/" + object.metadata.name: object.spec}'
