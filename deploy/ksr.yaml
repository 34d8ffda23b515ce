# Generated from deploy/helm/ksr by scripts/manifests.
# In your copy, set the Deployment's image and the ConfigMap's etcd endpoints.
apiVersion: v1
kind: Namespace
metadata:
  name: ksr-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ksr
  namespace: "ksr-system"
  labels:
    app.kubernetes.io/name: ksr
    app.kubernetes.io/instance: "ksr"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ksr
  namespace: "ksr-system"
  labels:
    app.kubernetes.io/name: ksr
    app.kubernetes.io/instance: "ksr"
data:
  ksr.yaml: |
    etcd:
      endpoints:
      - etcd.example:2379
    http:
      listen: :9191
    schemas:
    - contiv
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ksr-system:ksr
  labels:
    app.kubernetes.io/name: ksr
    app.kubernetes.io/instance: "ksr"
rules:
  - apiGroups: [""]
    resources: [endpoints, namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: ["networking.k8s.io"]
    resources: [networkpolicies]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ksr-system:ksr
  labels:
    app.kubernetes.io/name: ksr
    app.kubernetes.io/instance: "ksr"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ksr-system:ksr
subjects:
  - kind: ServiceAccount
    name: ksr
    namespace: "ksr-system"
---
apiVersion: v1
kind: Service
metadata:
  name: ksr
  namespace: "ksr-system"
  labels:
    app.kubernetes.io/name: ksr
    app.kubernetes.io/instance: "ksr"
spec:
  ipFamilyPolicy: PreferDualStack
  # The status page and the metrics matter most when ksr is not ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: ksr
    app.kubernetes.io/instance: "ksr"
  ports:
    - name: http
      port: 9191
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ksr
  namespace: "ksr-system"
  labels:
    app.kubernetes.io/name: ksr
    app.kubernetes.io/instance: "ksr"
spec:
  replicas: 1
  strategy:
    # The new instance lists the cluster as a standby before the old one goes.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: ksr
      app.kubernetes.io/instance: "ksr"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: ksr
        app.kubernetes.io/name: ksr
      annotations:
        # ksr reads its file once, so a change must replace the pods.
        checksum/config: "ea85178a46c5575a9de1bb24c32d17534c35c874219303a176e31a511081d991"
    spec:
      serviceAccountName: ksr
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: ksr
          image: "ksr:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          env:
            # Not a flag, so that `kubectl exec ... -- ksr status` has the same settings.
            - name: KSR_CONFIG
              value: /etc/ksr/config/ksr.yaml
          ports:
            - name: http
              containerPort: 9191
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 384Mi
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/ksr/config
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: ksr
