schemas: [contiv, v1]
namespaces: {include: [shop, billing]}
resources:
  endpoints: true
  pods-by-node: true
  nodes: true
  namespaces: true
custom:
  - name: sizes
    resource: configmaps
    prefix: /sizes/
    entries: "{object.metadata.name: int(object.data.size)}"
  - name: whole
    resource: configmaps
    prefix: /whole/
