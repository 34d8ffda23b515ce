{{/* This returns ksr's configuration file: .Values.config, plus what the chart knows about etcd and the port. */}}
{{- define "ksr.config" -}}
{{- $etcd := dict "endpoints" .Values.etcd.endpoints -}}
{{- if not .Values.etcd.endpoints -}}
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
{{- mergeOverwrite (deepCopy .Values.config) (dict "etcd" $etcd "http" $http) | toYaml -}}
{{- end -}}
