{{- if (.Values.networkPolicy).enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "ksr.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "ksr.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with no peers would admit everyone. */}}
  {{- $agents := and (eq (include "ksr.store" .) "perReplica") .Values.networkPolicy.etcdFrom }}
  {{- if or $agents .Values.networkPolicy.adminFrom }}
  ingress:
  {{- end }}
  {{- with $agents }}
    - ports: [{port: {{ add1 $.Values.port }}}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: {{ $.Values.port }}}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- if eq (include "ksr.store" .) "bundled" }}
{{- if and .Values.hostNetwork (not .Values.networkPolicy.etcdFrom) }}
{{- fail "networkPolicy.etcdFrom: with hostNetwork, ksr has a node's address; add an ipBlock for the nodes" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ksr.name" . }}-etcd
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "ksr.etcdLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ include "ksr.bundledPort" . }}}]
      from:
        - podSelector:
            matchLabels:
              {{- include "ksr.labels" . | nindent 14 }}
        {{- with .Values.networkPolicy.etcdFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
