apiVersion: v1
kind: Service
metadata:
  {{- include "ksr.metadata" . | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  # The status page and the metrics matter most when ksr is not ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "ksr.labels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.port }}
      targetPort: http
