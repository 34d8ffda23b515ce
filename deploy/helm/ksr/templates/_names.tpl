{{/* The name suits a Service, even with "-etcd" after it: it is short, starts with a letter, and has no dot. */}}
{{- define "ksr.name" -}}
{{- $release := replace "." "-" .Release.Name -}}
{{- if regexMatch "^[0-9]" $release -}}
  {{- $release = printf "ksr-%s" $release -}}
{{- end -}}
{{- ternary $release (printf "%s-ksr" $release) (contains "ksr" $release) | trunc 58 | trimSuffix "-" -}}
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

{{/* This takes a list of the chart's root, a suffix for the name, and a namespace. */}}
{{- define "ksr.metadataFor" -}}
name: {{ include "ksr.name" (first .) }}-{{ index . 1 }}
namespace: {{ last . | quote }}
labels:
  {{- include "ksr.labels" (first .) | nindent 2 }}
{{- end -}}

{{- define "ksr.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}
