{{/*
This returns what ksr will watch, as JSON: {namespace: [resource.group]}, where "" is the whole cluster.
It follows `is_on` in src/reflector/registry.rs; tests/install compares the two.
scripts/manifests generates files/reflectors.json.
*/}}
{{- define "ksr.access" -}}
{{- $config := .Values.config -}}
{{- $schemas := include "ksr.schemas" . | fromJsonArray -}}
{{- $choices := $config.resources | default dict -}}
{{- $included := dig "namespaces" "include" list $config -}}
{{- $clusterScoped := .Values.rbac.clusterScoped | default list -}}

{{- $watches := list -}}
{{- range $fullName, $reflector := .Files.Get "files/reflectors.json" | fromJson -}}
  {{- $name := base $fullName -}}
  {{- $plural := splitList "." $reflector.resource | first -}}
  {{- if not $reflector.namespaced -}}
    {{- $clusterScoped = append $clusterScoped $reflector.resource -}}
  {{- end -}}
  {{- $choice := true -}}
  {{- if not (has (dir $fullName) $schemas) -}}
    {{- $choice = false -}}
  {{- else if hasKey $choices $name -}}
    {{- $choice = get $choices $name -}}
  {{- else if not $reflector.default -}}
    {{- $choice = false -}}
  {{- else if not $reflector.namespaced -}}
    {{- $choice = empty $included -}}
  {{- else if hasKey $choices $plural -}}
    {{- $choice = get $choices $plural -}}
  {{- end -}}
  {{- /* A map of selectors turns the reflector on, even if the map is empty. */ -}}
  {{- if or (kindIs "map" $choice) $choice -}}
    {{- $resources := prepend ($reflector.also | default list) $reflector.resource -}}
    {{- if and (eq $name "firewall") (dig "firewall" "cluster-policies" false $config) -}}
      {{- $resources = concat $resources (list "nodes" "clusternetworkpolicies.policy.networking.k8s.io") -}}
    {{- end -}}
    {{- range $resource := $resources -}}
      {{- $watches = append $watches (dict "resource" $resource "in" $included) -}}
      {{- $selectors := get $choices (splitList "." $resource | first) -}}
      {{- $hasSelector := and (kindIs "map" $selectors) (values $selectors | compact) -}}
      {{- if and $reflector.also (or $included (dig "namespaces" "exclude" list $config) $hasSelector) -}}
        {{- fail (printf "config: namespaces or a selector on %s would hide objects from the %s; remove that, or give the %s a release of its own" $resource $name $name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $entry := $config.custom -}}
  {{- $in := ternary (dig "namespaces" "include" list $entry) $included (hasKey $entry "namespaces") -}}
  {{- $watches = append $watches (dict "resource" $entry.resource "in" $in) -}}
  {{- if get $entry "dns-domain" -}}
    {{- $watches = append $watches (dict "resource" "services" "in" $in) -}}
  {{- end -}}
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

{{/* This returns the RBAC rules for a list of resource.group, with one rule for each group. */}}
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
