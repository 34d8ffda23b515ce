{{- if .Values.serviceAccount.create -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ksr.account" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.labels" . | nindent 4 }}
{{- end }}
