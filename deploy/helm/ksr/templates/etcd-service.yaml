{{- $store := include "ksr.store" . -}}
{{- $name := printf "%s-etcd" (include "ksr.name" .) -}}
{{- if eq $store "perReplica" -}}
  {{- if lookup "apps/v1" "Deployment" .Release.Namespace $name -}}
    {{- fail (printf "etcd.perReplica: agents of the bundled etcd would lose their store; install a second release and move them, or delete the Deployment %s first" $name) -}}
  {{- end -}}
  {{- /* The API server would refuse the change too, but only after the agents' Secret had got the new address. */ -}}
  {{- $address := ((lookup "v1" "Service" .Release.Namespace $name).spec).clusterIP -}}
  {{- $wanted := .Values.etcd.perReplica.clusterIP -}}
  {{- if and $address $wanted (ne $address $wanted) -}}
    {{- fail (printf "etcd.perReplica.clusterIP: a Service's address cannot change; give the one that it has, which is %s" $address) -}}
  {{- end -}}
{{- end -}}
{{- if ne $store "existing" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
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
