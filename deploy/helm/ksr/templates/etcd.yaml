{{- if not .Values.etcd.endpoints -}}
{{- $name := printf "%s-etcd" (include "ksr.name" .) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
spec:
  selector:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
  ports:
    - name: client
      port: 2379
      targetPort: client
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
spec:
  replicas: 1
  # Two pods behind the Service would be two different stores.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "ksr.etcdLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "ksr.etcdLabels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # etcd would take a link such as ETCD_PORT for a setting.
      enableServiceLinks: false
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext:
        {{- include "ksr.podSecurity" . | nindent 8 }}
      containers:
        - name: etcd
          image: {{ quote .Values.etcd.bundled.image }}
          command: [etcd]
          args:
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://{{ $name }}.{{ .Release.Namespace }}.svc:2379
            - --listen-peer-urls=http://127.0.0.1:2380
            - --auto-compaction-retention=10m
          ports:
            - name: client
              containerPort: 2379
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.etcd.bundled.resources | nindent 12 }}
          securityContext:
            {{- include "ksr.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - name: data
              mountPath: /var/lib/etcd
      volumes:
        # ksr fills an empty etcd again.
        - name: data
          emptyDir: {}
{{- end }}
