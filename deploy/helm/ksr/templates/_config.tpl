{{/* This returns ksr's configuration file: .Values.config, plus what the chart knows about etcd and the port. */}}
{{- define "ksr.config" -}}
{{- $etcd := dict "endpoints" .Values.etcd.endpoints -}}
{{- $added := dict -}}
{{- if eq (include "ksr.store" .) "perReplica" -}}
  {{- $bundled := .Values.etcd.bundled -}}
  {{- $isBundledSet := or ($bundled.tls).secretName ($bundled.persistence).enabled $bundled.agentsMayWrite -}}
  {{- if or .Values.etcd.endpoints .Values.etcd.auth.secretName .Values.etcd.tls.secretName $isBundledSet -}}
    {{- fail "etcd.perReplica makes its own etcds and certificates; remove etcd.endpoints, etcd.tls, etcd.auth and etcd.bundled" -}}
  {{- end -}}
  {{- if eq (int .Values.port) 65535 -}}
    {{- fail "port: etcd.perReplica also needs the next port; choose a lower one" -}}
  {{- end -}}
  {{- $etcd = dict "endpoints" (list (include "ksr.socket" .)) "reclaim-space" true -}}
  {{- /* No standby waits for this etcd, so ksr may as well sit out a crowd of agents. */ -}}
  {{- range list "lease" "operation-timeout" -}}
    {{- $_ := set $etcd . (dig "etcd" . "10s" $.Values.config) -}}
  {{- end -}}
  {{- /* The agents' certificate is listed so that its expiry is among the metrics. */ -}}
  {{- $trusted := list "/etc/ksr/gateway-tls/ca.crt" "/etc/ksr/agent-cert/tls.crt" -}}
  {{- $gateway := dict "listen" (printf ":%d" (add1 .Values.port)) "client-ca-files" $trusted -}}
  {{- $_ := merge $gateway (dict "cert-file" "/etc/ksr/gateway-tls/tls.crt" "key-file" "/etc/ksr/gateway-tls/tls.key") -}}
  {{- $added = dict "schemas" (include "ksr.schemas" . | fromJsonArray) "gateway" $gateway -}}
{{- else if not .Values.etcd.endpoints -}}
  {{- $hasTls := dig "tls" "secretName" "" .Values.etcd.bundled -}}
  {{- if or .Values.etcd.auth.secretName (and .Values.etcd.tls.secretName (not $hasTls)) -}}
    {{- fail "etcd.auth, and etcd.tls without etcd.bundled.tls, are for an existing etcd; set etcd.endpoints too" -}}
  {{- end -}}
  {{- if and $hasTls (not .Values.etcd.tls.secretName) -}}
    {{- fail "etcd.bundled.tls: ksr then needs a client certificate; name its Secret in etcd.tls.secretName" -}}
  {{- end -}}
  {{- $_ := set $etcd "endpoints" (list (printf "%s-etcd.%s.svc:2379" (include "ksr.name" .) .Release.Namespace)) -}}
{{- end -}}
{{- $tls := .Values.etcd.tls -}}
{{- if $tls.secretName -}}
  {{- if ne (empty $tls.certKey) (empty $tls.keyKey) -}}
    {{- fail "etcd.tls.certKey and etcd.tls.keyKey: give both or neither" -}}
  {{- end -}}
  {{- if not (or $tls.caKey $tls.certKey) -}}
    {{- fail "etcd.tls takes nothing from its Secret; leave secretName empty, and write https:// before each endpoint" -}}
  {{- end -}}
  {{- range $field, $key := dict "ca-file" $tls.caKey "cert-file" $tls.certKey "key-file" $tls.keyKey -}}
    {{- if $key -}}
      {{- $_ := set $etcd $field (printf "/etc/ksr/etcd-tls/%s" $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if .Values.etcd.auth.secretName -}}
  {{- $_ := set $etcd "password-file" (printf "/etc/ksr/etcd-auth/%s" .Values.etcd.auth.passwordKey) -}}
{{- end -}}
{{- $http := dict "listen" (printf ":%d" (int .Values.port)) -}}
{{- if (.Values.tls).secretName -}}
  {{- $_ := merge $http (dict "cert-file" "/etc/ksr/admin-tls/tls.crt" "key-file" "/etc/ksr/admin-tls/tls.key") -}}
{{- end -}}
{{- mergeOverwrite (deepCopy .Values.config) (dict "etcd" $etcd "http" $http) $added | toYaml -}}
{{- end -}}
