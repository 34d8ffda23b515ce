{{- $dashboard := .Values.monitoring.dashboard -}}
{{- if $dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ksr.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "ksr.labels" . | fromYaml) $dashboard.labels | toYaml | nindent 4 }}
data:
  ksr.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
