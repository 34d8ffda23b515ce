# A custom resource, as one key for each field that its reader wants:
#
#   /widgets/<namespace>/<name>/colour   red
#   /widgets/<namespace>/<name>/sizes    [1,2]
#
# ksr needs list and watch on widgets.example.com.

# No built-in reflectors. To keep them, copy the entry into your own file.
schemas: []

custom:
  - name: widgets
    resource: widgets.example.com
    prefix: /widgets/
    # A field that is absent is an error, so an optional one is read with `.?` and a default.
    filter: object.spec.?enabled.orValue(false)
    entries: |
      {
        object.metadata.namespace + "/" + object.metadata.name + "/colour": object.spec.colour,
        object.metadata.namespace + "/" + object.metadata.name + "/sizes": object.spec.?sizes.orValue([])
      }
