{{/* This returns which etcd ksr writes to: "perReplica", "existing" or "bundled". */}}
{{- define "ksr.store" -}}
{{- if (.Values.etcd.perReplica).enabled -}}
perReplica
{{- else -}}
{{- ternary "bundled" "existing" (empty .Values.etcd.endpoints) -}}
{{- end -}}
{{- end -}}

{{/* This returns the schemas that ksr writes, as JSON. The default value is [contiv], so that counts as no choice. */}}
{{- define "ksr.schemas" -}}
{{- $schemas := dig "schemas" (list "contiv") .Values.config -}}
{{- if eq (include "ksr.store" .) "perReplica" -}}
  {{- if and (has "contiv" $schemas) (has "v1" $schemas) -}}
    {{- fail "config.schemas: Contiv's agents write to etcd, which etcd.perReplica does not allow; remove contiv, or use etcd.endpoints" -}}
  {{- end -}}
  {{- $schemas = ternary $schemas (list "v1") (empty $schemas) -}}
{{- end -}}
{{- toJson $schemas -}}
{{- end -}}

{{- define "ksr.replicas" -}}
{{- if and (eq (include "ksr.store" .) "perReplica") .Values.replicas -}}
{{- max 2 .Values.replicas -}}
{{- else -}}
{{- .Values.replicas -}}
{{- end -}}
{{- end -}}

{{/* A node's own port 2379 may be taken by the cluster's etcd. */}}
{{- define "ksr.bundledPort" -}}
{{- ternary 2379 (add1 .Values.port) (not .Values.hostNetwork) -}}
{{- end -}}

{{/* The remaining templates return "true", or nothing. */}}
{{- define "ksr.hasFirewall" -}}
{{- if and (.Values.config.resources).firewall (has "v1" (include "ksr.schemas" . | fromJsonArray)) -}}
true
{{- end -}}
{{- end -}}

{{/* A firewall agent closes a pod until ksr has written its entry, but it never closes the node's own network. */}}
{{- define "ksr.hostNetwork" -}}
{{- $isNeeded := and (eq (include "ksr.store" .) "perReplica") (include "ksr.hasFirewall" .) -}}
{{- if ternary .Values.hostNetwork $isNeeded (kindIs "bool" .Values.hostNetwork) -}}
true
{{- end -}}
{{- end -}}

{{/* The bundled etcd is behind the gateway if its agents have certificates, and need not write as Contiv's do. */}}
{{- define "ksr.bundledIsReadOnly" -}}
{{- $bundled := .Values.etcd.bundled -}}
{{- if and ($bundled.tls).secretName (not $bundled.agentsMayWrite) (not (has "contiv" (include "ksr.schemas" . | fromJsonArray))) -}}
true
{{- end -}}
{{- end -}}
