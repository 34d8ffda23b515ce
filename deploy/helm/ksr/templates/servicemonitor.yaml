{{- $monitor := .Values.monitoring.serviceMonitor -}}
{{- if $monitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "ksr.metadata" . | nindent 2 }}
    {{- with $monitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "ksr.labels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval }}
      {{- with (.Values.tls).secretName }}
      {{- $name := printf "%s.%s.svc" (include "ksr.name" $) $.Release.Namespace }}
      {{- $trust := dict "serverName" $name "ca" (dict "secret" (dict "name" . "key" "ca.crt")) }}
      scheme: https
      tlsConfig:
        {{- $monitor.tlsConfig | default $trust | toYaml | nindent 8 }}
      {{- end }}
{{- end }}
