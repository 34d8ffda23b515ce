apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ksr.metadata" . | nindent 2 }}
data:
  ksr.yaml: |
    {{- include "ksr.config" . | nindent 4 }}
