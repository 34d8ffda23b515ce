{{- if not .Values.etcd.endpoints -}}
{{- $name := printf "%s-etcd" (include "ksr.name" .) -}}
{{- $bundled := .Values.etcd.bundled -}}
{{- $tls := ($bundled.tls).secretName -}}
{{- $scheme := ternary "http" "https" (empty $tls) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
spec:
  ipFamilyPolicy: PreferDualStack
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
            # In Go, 0.0.0.0 means all IPv4 and IPv6 addresses.
            - --listen-client-urls={{ $scheme }}://0.0.0.0:2379
            - --advertise-client-urls={{ $scheme }}://{{ $name }}.{{ .Release.Namespace }}.svc:2379
            - --listen-peer-urls=http://127.0.0.1:2380
            - --auto-compaction-retention={{ $bundled.compaction | default "10m" }}
            {{- if $tls }}
            - --cert-file=/etc/etcd/tls/tls.crt
            - --key-file=/etc/etcd/tls/tls.key
            - --trusted-ca-file=/etc/etcd/tls/ca.crt
            - --client-cert-auth
            # The kubelet has no certificate for its probe.
            - --listen-metrics-urls=http://0.0.0.0:2381
            {{- end }}
          ports:
            - name: client
              containerPort: 2379
          readinessProbe:
            httpGet: {path: /health, port: {{ ternary "client" 2381 (empty $tls) }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.etcd.bundled.resources | nindent 12 }}
          securityContext:
            {{- include "ksr.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - name: data
              mountPath: /var/lib/etcd
            {{- if $tls }}
            - name: tls
              mountPath: /etc/etcd/tls
              readOnly: true
            {{- end }}
      volumes:
        - name: data
          {{- if ($bundled.persistence).enabled }}
          persistentVolumeClaim:
            claimName: {{ $name }}
          {{- else }}
          # ksr fills an empty etcd again.
          emptyDir: {}
          {{- end }}
        {{- with $tls }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
{{- if ($bundled.persistence).enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
  annotations:
    # The volume may hold the agents' own keys, which nothing can rebuild.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $bundled.persistence.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $bundled.persistence.size | default "4Gi" | quote }}
{{- end }}
{{- end }}
