{{/* The name is short enough for a Service, even with "-etcd" after it. */}}
{{- define "ksr.name" -}}
{{- ternary .Release.Name (printf "%s-ksr" .Release.Name) (contains "ksr" .Release.Name) | trunc 58 | trimSuffix "-" -}}
{{- end -}}

{{- define "ksr.account" -}}
{{- if .Values.serviceAccount.create -}}
{{- .Values.serviceAccount.name | default (include "ksr.name" .) -}}
{{- else -}}
{{- required "serviceAccount.name: name the existing account, or set serviceAccount.create" .Values.serviceAccount.name -}}
{{- end -}}
{{- end -}}

{{- define "ksr.labels" -}}
app.kubernetes.io/name: ksr
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "ksr.etcdLabels" -}}
app.kubernetes.io/name: ksr-etcd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "ksr.metadata" -}}
name: {{ include "ksr.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "ksr.labels" . | nindent 2 }}
{{- end -}}
