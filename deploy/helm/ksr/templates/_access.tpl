{{/*
What ksr will watch, as JSON: {namespace: [resource.group]}, where "" is the whole cluster.
It follows `is_on` in src/reflector/registry.rs; tests/install compares the two.
*/}}
{{- define "ksr.access" -}}
{{- $config := .Values.config -}}
{{- $choices := $config.resources | default dict -}}
{{- $included := dig "namespaces" "include" list $config -}}
{{- $clusterScoped := concat (list "namespaces" "nodes" "servicecidrs.networking.k8s.io") .Values.rbac.clusterScoped -}}
{{- $reflectors := dict
  "contiv" (list "namespaces" "nodes" "pods" "services" "endpoints" "networkpolicies" "sfc-pods")
  "v1" (list "namespaces" "nodes" "pods" "pods-by-node" "services" "endpointslices" "endpoints" "networkpolicies" "servicecidrs") -}}
{{- $resources := dict
  "sfc-pods" "pods"
  "pods-by-node" "pods"
  "endpointslices" "endpointslices.discovery.k8s.io"
  "networkpolicies" "networkpolicies.networking.k8s.io"
  "servicecidrs" "servicecidrs.networking.k8s.io" -}}

{{- $watches := list -}}
{{- range $schema := dig "schemas" (list "contiv") $config -}}
  {{- range $name := get $reflectors $schema -}}
    {{- $resource := get $resources $name | default $name -}}
    {{- $choice := true -}}
    {{- if hasKey $choices $name -}}
      {{- $choice = get $choices $name -}}
    {{- else if and (eq $schema "v1") (has $name (list "endpoints" "pods-by-node")) -}}
      {{- $choice = false -}}
    {{- else if has $resource $clusterScoped -}}
      {{- $choice = empty $included -}}
    {{- else if hasKey $choices $resource -}}
      {{- $choice = get $choices $resource -}}
    {{- end -}}
    {{- /* Selectors turn it on, even when there are none. */ -}}
    {{- if or (kindIs "map" $choice) $choice -}}
      {{- $watches = append $watches (dict "resource" $resource "in" $included) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $entry := $config.custom -}}
  {{- $in := ternary (dig "namespaces" "include" list $entry) $included (hasKey $entry "namespaces") -}}
  {{- $watches = append $watches (dict "resource" $entry.resource "in" $in) -}}
{{- end -}}
{{- if not $watches -}}
  {{- fail "config: nothing is left to reflect; turn on a resource of a chosen schema" -}}
{{- end -}}

{{- $access := dict -}}
{{- range $watch := $watches -}}
  {{- $everywhere := or (empty $watch.in) (has $watch.resource $clusterScoped) -}}
  {{- range $namespace := ternary (list "") $watch.in $everywhere -}}
    {{- $_ := set $access $namespace (append (get $access $namespace | default list) $watch.resource | uniq | sortAlpha) -}}
  {{- end -}}
{{- end -}}
{{- toJson $access -}}
{{- end -}}

{{/* Rules for a list of resource.group, one for each group. */}}
{{- define "ksr.rules" -}}
{{- $groups := dict -}}
{{- range . -}}
  {{- $parts := splitList "." . -}}
  {{- $group := rest $parts | join "." -}}
  {{- $_ := set $groups $group (append (get $groups $group | default list) (first $parts)) -}}
{{- end -}}
rules:
{{- range $group, $plurals := $groups }}
  - apiGroups: [{{ quote $group }}]
    resources: [{{ join ", " $plurals }}]
    verbs: [list, watch]
{{- end }}
{{- end -}}
