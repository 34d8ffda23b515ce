{{- $secrets := dict -}}
{{- $adminTls := (.Values.tls).secretName -}}
{{- range $volume, $secret := dict "admin-tls" $adminTls "etcd-tls" .Values.etcd.tls.secretName "etcd-auth" .Values.etcd.auth.secretName -}}
  {{- if $secret -}}
    {{- $_ := set $secrets $volume $secret -}}
  {{- end -}}
{{- end -}}
{{- $isPerReplica := eq (include "ksr.store" .) "perReplica" -}}
{{- $resources := .Values.resources -}}
{{- if $isPerReplica -}}
  {{- /* The gateway needs more memory than the default of `resources`, which other installs rely on. */ -}}
  {{- if ne (toJson $resources) `{"limits":{"memory":"384Mi"},"requests":{"cpu":"50m","memory":"64Mi"}}` -}}
    {{- fail "resources: with etcd.perReplica, set etcd.perReplica.resources.ksr instead" -}}
  {{- end -}}
  {{- $resources = (.Values.etcd.perReplica.resources).ksr -}}
  {{- $_ := set $secrets "gateway-tls" (printf "%s-gateway" (include "ksr.name" .)) -}}
{{- end -}}
{{- $hostNetwork := include "ksr.hostNetwork" . -}}
{{- /* The profiler keeps its samples in a temporary file. */ -}}
{{- $profiles := dig "http" "debug-routes" false .Values.config -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ksr.metadata" . | nindent 2 }}
spec:
  replicas: {{ include "ksr.replicas" . }}
  {{- if $isPerReplica }}
  # Every node must know the new pod before the next old one goes.
  minReadySeconds: 10
  {{- end }}
  strategy:
    {{- if $hostNetwork }}
    # Two instances cannot share a node's port.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    # The new instance lists the cluster as a standby before the old one goes.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "ksr.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "ksr.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        # ksr reads its file once, so a change must replace the pods.
        checksum/config: {{ include "ksr.config" . | sha256sum | quote }}
        {{- if $isPerReplica }}
        kubectl.kubernetes.io/default-container: ksr
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "ksr.account" . }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- if $hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.dnsPolicy | default (ternary "ClusterFirstWithHostNet" "" (not (empty $hostNetwork))) }}
      dnsPolicy: {{ . }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if gt (int (include "ksr.replicas" .)) 1 }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          {{- if and $isPerReplica (eq . "kubernetes.io/hostname") }}
          # One lost node must not take every store with it. Nodes that cannot take the pod, and the pods of an
          # earlier version, do not count.
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          {{- else }}
          whenUnsatisfiable: ScheduleAnyway
          {{- end }}
          labelSelector:
            matchLabels:
              {{- include "ksr.labels" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      securityContext:
        {{- include "ksr.podSecurity" . | nindent 8 }}
      containers:
        - name: ksr
          {{- include "ksr.image" . | nindent 10 }}
          args: [run]
          env:
            # Not a flag, so that `kubectl exec ... -- ksr status` has the same settings.
            - name: KSR_CONFIG
              value: /etc/ksr/config/ksr.yaml
            {{- with .Values.etcd.auth.secretName }}
            - name: KSR_ETCD_USER
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: {{ quote $.Values.etcd.auth.userKey }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.port }}
            {{- if $isPerReplica }}
            - name: client
              containerPort: {{ add1 .Values.port }}
            {{- end }}
          livenessProbe:
            httpGet: {path: /livez, port: http{{ if $adminTls }}, scheme: HTTPS{{ end }}}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz{{ if $isPerReplica }}/gateway{{ end }}, port: http{{ if $adminTls }}, scheme: HTTPS{{ end }}}
            periodSeconds: {{ ternary 2 5 $isPerReplica }}
            timeoutSeconds: 5
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            {{- include "ksr.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- range prepend (keys $secrets | sortAlpha) "config" }}
            - name: {{ . }}
              mountPath: /etc/ksr/{{ . }}
              readOnly: true
            {{- end }}
            {{- if $isPerReplica }}
            - name: agent-cert
              mountPath: /etc/ksr/agent-cert
              readOnly: true
            {{- include "ksr.socketMount" . | nindent 12 }}
            {{- end }}
            {{- if $profiles }}
            - name: tmp
              mountPath: /tmp
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- if $isPerReplica }}
        {{- include "ksr.replicaEtcd" . | nindent 8 }}
        {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "ksr.name" . }}
        {{- range $volume, $secret := $secrets }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $secret }}
        {{- end }}
        {{- if $isPerReplica }}
        - name: agent-cert
          secret:
            secretName: {{ include "ksr.name" . }}-agent
            items: [{key: tls.crt, path: tls.crt}]
        - name: data
          emptyDir: {}
        {{- include "ksr.socketVolume" . | nindent 8 }}
        {{- end }}
        {{- if $profiles }}
        - name: tmp
          emptyDir: {}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
