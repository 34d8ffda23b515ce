{{- if eq (include "ksr.store" .) "perReplica" -}}
{{- $name := include "ksr.name" . -}}
{{- $own := .Release.Namespace -}}
{{- $values := .Values.etcd.perReplica -}}
{{- $issuer := $values.issuer | default dict -}}
{{- $service := printf "%s-etcd" $name -}}
{{- /* The local names are for `kubectl port-forward`. */ -}}
{{- $hosts := list $service (printf "%s.%s" $service $own) (printf "%s.%s.svc" $service $own) (printf "%s.%s.svc.cluster.local" $service $own) "localhost" -}}
{{- $addresses := list "127.0.0.1" $values.clusterIP | compact -}}
{{- $agentNamespaces := prepend ($values.agentNamespaces | default list) $own | uniq -}}
{{- $agentData := dict "endpoint" (include "ksr.agentEndpoint" . | b64enc) -}}

{{- if $issuer.name }}
{{- if and (gt (len $agentNamespaces) 1) (eq $issuer.kind "Issuer") }}
  {{- fail "etcd.perReplica.agentNamespaces: an Issuer serves only its own namespace; name a ClusterIssuer in etcd.perReplica.issuer" }}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "ksr.metadataFor" (list . "gateway" $own) | nindent 2 }}
spec:
  secretName: {{ $name }}-gateway
  dnsNames: {{ toJson $hosts }}
  ipAddresses: {{ toJson $addresses }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ toJson $issuer }}
{{- range $agentNamespaces }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "ksr.metadataFor" (list $ "agent" .) | nindent 2 }}
spec:
  # cert-manager adds its keys to the chart's Secret.
  secretName: {{ $name }}-agent
  commonName: ksr-agent
  usages: [digital signature, client auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ toJson $issuer }}
{{- end }}

{{- else }}
{{- /* One Secret, which no pod mounts, carries the authority and both certificates from one upgrade to the next. */}}
{{- $kept := lookup "v1" "Secret" $own (printf "%s-ca" $name) }}
{{- $data := $kept.data | default dict }}
{{- $annotations := ($kept.metadata).annotations | default dict }}
{{- if not (and (get $data "ca.crt") (get $data "ca.key")) }}
  {{- /* The authority never has to be renewed, so the old and the new certificates always trust each other. */}}
  {{- $authority := genCAWithKey "ksr" 36500 (genPrivateKey "ecdsa") }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "ca.key" (b64enc $authority.Key) }}
  {{- $annotations = dict }}
{{- end }}
{{- $renewAfter := get $annotations "ksr/renew-after" }}
{{- if or (lt $renewAfter (now | date "2006-01-02")) (ne (get $annotations "ksr/addresses") (join "," $addresses)) }}
  {{- $authority := buildCustomCert (get $data "ca.crt") (get $data "ca.key") }}
  {{- $gateway := genSignedCertWithKey "ksr-gateway" $addresses $hosts 1825 $authority (genPrivateKey "ecdsa") }}
  {{- $agent := genSignedCertWithKey "ksr-agent" nil nil 1825 $authority (genPrivateKey "ecdsa") }}
  {{- range $owner, $pair := dict "gateway" $gateway "agent" $agent }}
    {{- $_ := set $data (printf "%s.crt" $owner) (b64enc $pair.Cert) }}
    {{- $_ := set $data (printf "%s.key" $owner) (b64enc $pair.Key) }}
  {{- end }}
  {{- $renewAfter = now | dateModify "8760h" | date "2006-01-02" }}
{{- end }}
{{- $_ := merge $agentData (dict "ca.crt" (get $data "ca.crt") "tls.crt" (get $data "agent.crt") "tls.key" (get $data "agent.key")) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "ksr.metadataFor" (list . "ca" $own) | nindent 2 }}
  annotations:
    ksr/renew-after: {{ quote $renewAfter }}
    ksr/addresses: {{ join "," $addresses | quote }}
data:
  {{- toYaml $data | nindent 2 }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "ksr.metadataFor" (list . "gateway" $own) | nindent 2 }}
data:
  ca.crt: {{ get $data "ca.crt" }}
  tls.crt: {{ get $data "gateway.crt" }}
  tls.key: {{ get $data "gateway.key" }}
{{- end }}

{{- range $agentNamespaces }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "ksr.metadataFor" (list $ "agent" .) | nindent 2 }}
data:
  {{- toYaml $agentData | nindent 2 }}
{{- end }}
{{- end }}
