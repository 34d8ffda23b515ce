{{- $store := include "ksr.store" . -}}
{{- if ne $store "existing" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ksr.name" . }}-etcd
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
spec:
  ipFamilyPolicy: PreferDualStack
  {{- if eq $store "perReplica" }}
  {{- with .Values.etcd.perReplica.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  {{- end }}
  selector:
    {{- include (ternary "ksr.etcdLabels" "ksr.labels" (eq $store "bundled")) . | nindent 4 }}
  ports:
    - name: client
      port: 2379
      targetPort: client
{{- end }}
