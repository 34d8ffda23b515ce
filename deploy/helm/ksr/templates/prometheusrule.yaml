{{- $rule := .Values.monitoring.prometheusRule -}}
{{- if $rule.enabled -}}
{{- /* The operator labels a target with its Service's namespace and, as job, its name. */ -}}
{{- $release := printf "namespace=%q, job=%q" .Release.Namespace (include "ksr.name" .) -}}
{{- $alerts := .Files.Get "files/alerts.yaml" | replace `namespace="ksr-system", job="ksr"` $release -}}
{{- $rules := $alerts | replace "docs/runbook.md" $rule.runbookUrl | fromYaml -}}
{{- if ne (include "ksr.store" .) "perReplica" -}}
  {{- /* The last group is for the gateway. */ -}}
  {{- $_ := set $rules "groups" (initial $rules.groups) -}}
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
