{{- $rule := .Values.monitoring.prometheusRule -}}
{{- if $rule.enabled -}}
{{- /* The operator labels a target with its Service's namespace and, as job, its name. */ -}}
{{- $release := printf "namespace=%q, job=%q" .Release.Namespace (include "ksr.name" .) -}}
{{- $alerts := .Files.Get "files/alerts.yaml" | replace `namespace="ksr-system", job="ksr"` $release -}}
{{- $rules := $alerts | replace "docs/runbook.md" $rule.runbookUrl | fromYaml -}}
{{- range $rules.groups -}}
  {{- if and (eq .name "ksr-gateway") (ne (include "ksr.store" $) "perReplica") -}}
    {{- $_ := set $rules "groups" (without $rules.groups .) -}}
  {{- end -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "ksr.metadata" . | nindent 2 }}
    {{- with $rule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
