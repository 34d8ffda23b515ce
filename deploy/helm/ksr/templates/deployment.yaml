{{- $secrets := dict -}}
{{- $adminTls := (.Values.tls).secretName -}}
{{- range $volume, $secret := dict "admin-tls" $adminTls "etcd-tls" .Values.etcd.tls.secretName "etcd-auth" .Values.etcd.auth.secretName -}}
  {{- if $secret -}}
    {{- $_ := set $secrets $volume $secret -}}
  {{- end -}}
{{- end -}}
{{- /* The profiler keeps its samples in a temporary file. */ -}}
{{- $profiles := dig "http" "debug-routes" false .Values.config -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ksr.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if .Values.hostNetwork }}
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
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "ksr.account" . }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.dnsPolicy | default (ternary "ClusterFirstWithHostNet" "" (not (not .Values.hostNetwork))) }}
      dnsPolicy: {{ . }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if gt (int .Values.replicas) 1 }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "ksr.labels" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      securityContext:
        {{- include "ksr.podSecurity" . | nindent 8 }}
      containers:
        - name: ksr
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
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
          livenessProbe:
            httpGet: {path: /livez, port: http{{ if $adminTls }}, scheme: HTTPS{{ end }}}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http{{ if $adminTls }}, scheme: HTTPS{{ end }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "ksr.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- range prepend (keys $secrets | sortAlpha) "config" }}
            - name: {{ . }}
              mountPath: /etc/ksr/{{ . }}
              readOnly: true
            {{- end }}
            {{- if $profiles }}
            - name: tmp
              mountPath: /tmp
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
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
        {{- if $profiles }}
        - name: tmp
          emptyDir: {}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
