{{/* These templates describe an etcd that listens only on a socket in its pod, behind ksr's gateway. */}}

{{/* Some releases of etcd take a socket's name only in the form host:port, and put it in the working directory. */}}
{{- define "ksr.socket" -}}
unix:///run/etcd/etcd.sock:0
{{- end -}}

{{- define "ksr.socketArgs" -}}
- --listen-client-urls=unix://etcd.sock:0
- --listen-peer-urls=unix://peer.sock:0
- --enable-grpc-gateway=false
{{- end -}}

{{- define "ksr.socketMount" -}}
- name: socket
  mountPath: /run/etcd
{{- end -}}

{{- define "ksr.socketVolume" -}}
- name: socket
  emptyDir: {medium: Memory}
{{- end -}}

{{/* This returns the address at which agents reach the store. */}}
{{- define "ksr.agentEndpoint" -}}
{{- $host := .Values.etcd.perReplica.clusterIP | default (printf "%s-etcd.%s.svc" (include "ksr.name" .) .Release.Namespace) -}}
https://{{ ternary (printf "[%s]" $host) $host (contains ":" $host) }}:2379
{{- end -}}

{{/* This returns the container that etcd.perReplica adds to ksr's pod. */}}
{{- define "ksr.replicaEtcd" -}}
- name: etcd
  image: {{ required "etcd.perReplica.image is missing; upgrade with --reset-then-reuse-values in place of --reuse-values" .Values.etcd.perReplica.image | quote }}
  command: [etcd]
  workingDir: /run/etcd
  args:
    - --data-dir=/var/lib/etcd/data
    {{- include "ksr.socketArgs" . | nindent 4 }}
    - --advertise-client-urls={{ include "ksr.agentEndpoint" . }}
    - --auto-compaction-retention=5m
    # etcd keeps this many writes in memory and in its log.
    - --snapshot-count=5000
    - --log-level=warn
  livenessProbe:
    exec:
      command: [etcdctl, --endpoints=unix://etcd.sock:0, --command-timeout=10s, endpoint, status]
    periodSeconds: 10
    timeoutSeconds: 15
    failureThreshold: 6
  resources:
    {{- toYaml .Values.etcd.perReplica.resources.etcd | nindent 4 }}
  securityContext:
    {{- include "ksr.containerSecurity" . | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    - name: data
      mountPath: /var/lib/etcd
    {{- include "ksr.socketMount" . | nindent 4 }}
{{- end -}}
