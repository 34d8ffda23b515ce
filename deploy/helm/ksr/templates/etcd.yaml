{{- if eq (include "ksr.store" .) "bundled" -}}
{{- $name := printf "%s-etcd" (include "ksr.name" .) -}}
{{- $bundled := .Values.etcd.bundled -}}
{{- $tls := ($bundled.tls).secretName -}}
{{- $scheme := ternary "http" "https" (empty $tls) -}}
{{- $isReadOnly := include "ksr.bundledIsReadOnly" . -}}
{{- $port := include "ksr.bundledPort" . | int -}}
{{- if $isReadOnly }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ksr.etcdLabels" . | nindent 4 }}
data:
  ksr.yaml: |
    etcd:
      endpoints: [{{ include "ksr.socket" . | quote }}]
    gateway:
      listen: ":{{ $port }}"
      cert-file: /etc/etcd/tls/tls.crt
      key-file: /etc/etcd/tls/tls.key
      client-ca-files: [/etc/etcd/tls/ca.crt]
      writer-cert-file: /etc/ksr/writer-cert/tls.crt
---
{{ end -}}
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
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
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
          {{- if $isReadOnly }}
          workingDir: /run/etcd
          {{- end }}
          args:
            - --data-dir=/var/lib/etcd/data
            {{- if $isReadOnly }}
            {{- include "ksr.socketArgs" . | nindent 12 }}
            {{- else }}
            # In Go, 0.0.0.0 means all IPv4 and IPv6 addresses.
            - --listen-client-urls={{ $scheme }}://0.0.0.0:{{ $port }}
            {{- end }}
            - --advertise-client-urls={{ $scheme }}://{{ $name }}.{{ .Release.Namespace }}.svc:2379
            {{- if not $isReadOnly }}
            - --listen-peer-urls=http://127.0.0.1:{{ add $port 1 }}
            {{- end }}
            - --auto-compaction-retention={{ $bundled.compaction | default "10m" }}
            {{- if and $tls (not $isReadOnly) }}
            - --cert-file=/etc/etcd/tls/tls.crt
            - --key-file=/etc/etcd/tls/tls.key
            - --trusted-ca-file=/etc/etcd/tls/ca.crt
            - --client-cert-auth
            {{- end }}
            {{- if $tls }}
            # The kubelet has no certificate for its probe.
            - --listen-metrics-urls=http://0.0.0.0:{{ add $port 2 }}
            {{- end }}
          {{- if not $isReadOnly }}
          ports:
            - name: client
              containerPort: {{ $port }}
          {{- end }}
          readinessProbe:
            # A full etcd still serves reads.
            httpGet: {path: "/health?exclude=NOSPACE", port: {{ ternary "client" (add $port 2) (empty $tls) }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.etcd.bundled.resources | nindent 12 }}
          securityContext:
            {{- include "ksr.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - name: data
              mountPath: /var/lib/etcd
            {{- if $isReadOnly }}
            {{- include "ksr.socketMount" . | nindent 12 }}
            {{- else if $tls }}
            - name: tls
              mountPath: /etc/etcd/tls
              readOnly: true
            {{- end }}
        {{- if $isReadOnly }}
        - name: gateway
          {{- include "ksr.image" . | nindent 10 }}
          args: [gateway, --config=/etc/ksr/config/ksr.yaml]
          ports:
            - name: client
              containerPort: {{ $port }}
          readinessProbe:
            tcpSocket: {port: client}
            periodSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "ksr.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/ksr/config
              readOnly: true
            - name: tls
              mountPath: /etc/etcd/tls
              readOnly: true
            - name: writer-cert
              mountPath: /etc/ksr/writer-cert
              readOnly: true
            {{- include "ksr.socketMount" . | nindent 12 }}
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
        {{- if $isReadOnly }}
        - name: config
          configMap:
            name: {{ $name }}
        - name: writer-cert
          secret:
            secretName: {{ quote .Values.etcd.tls.secretName }}
            items: [{key: {{ required "etcd.tls.certKey: the bundled etcd knows ksr by its certificate; name its key" .Values.etcd.tls.certKey | quote }}, path: tls.crt}]
        {{- include "ksr.socketVolume" . | nindent 8 }}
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
