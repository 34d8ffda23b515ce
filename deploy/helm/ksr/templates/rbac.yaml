{{- if .Values.rbac.create }}
{{- /* These objects live outside the release's namespace, so their name includes that namespace. */}}
{{- $name := printf "%s:%s" .Release.Namespace (include "ksr.name" .) }}
{{- $access := include "ksr.access" . | fromJson }}
{{- if and .Values.rbac.clusterIdentity (not (hasKey $access "kube-system")) }}
{{- $_ := set $access "kube-system" list }}
{{- end }}
{{- range $namespace, $resources := $access }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "ksr.labels" $ | nindent 4 }}
{{ include "ksr.rules" $resources }}
{{- if and $.Values.rbac.clusterIdentity (eq $namespace "kube-system") }}
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "ksr.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "ksr.account" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
