# Replicas of one model behind sglang-router. UNTESTED: it has never been applied to a cluster.
# Build both images as docs/scaling.md says, set the model and the sizes, and then:
#   kubectl apply -f deploy/kubernetes.yaml
# Clients use http://jumar-router:8000/v1.
apiVersion: v1
kind: Namespace
metadata:
  name: jumar
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jumar
  namespace: jumar
spec:
  replicas: 2
  selector:
    matchLabels: {app: jumar}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: jumar}
    spec:
      # The pause before SIGTERM, then --drain-timeout, and a little to spare.
      terminationGracePeriodSeconds: 140
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: jumar
          image: jumar
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - Qwen/Qwen3-1.7B
            - --host=0.0.0.0
            - --port=8000
            - --management-port=8001
            - --metrics-port=8002
            - --drain-timeout=120
          ports:
            - {name: http, containerPort: 8000}
            - {name: management, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # jumar takes its threads and its memory plan from these. Equal requests and limits let
          # the static CPU manager give it whole cores.
          resources:
            requests: {cpu: 8, memory: 12Gi}
            limits: {cpu: 8, memory: 12Gi}
          # Probes use their own port, which clients cannot crowd. Nothing answers until the model
          # is downloaded and loaded, for which this allows half an hour.
          startupProbe:
            httpGet: {path: /health, port: management}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          # A busy server is healthy. Both fail if a step is stuck, and /health also while it stops.
          readinessProbe:
            httpGet: {path: /health, port: management}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: management}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # After SIGTERM new requests get 503, so the router first gets time to learn of it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache}
      volumes:
        # A shared volume here would save each pod its download.
        - name: models
          emptyDir: {}
---
# Only the router may send requests, and only the kubelet's probes reach the management port. If the
# cluster's network does not enforce policies, give the servers and the router an API key instead.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jumar
  namespace: jumar
spec:
  podSelector:
    matchLabels: {app: jumar}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: jumar-router}
      ports: [{port: http}]
    - ports: [{port: metrics}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: jumar-router
  namespace: jumar
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watch-pods
  namespace: jumar
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: watch-pods
  namespace: jumar
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watch-pods}
subjects:
  - {kind: ServiceAccount, name: jumar-router, namespace: jumar}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jumar-router
  namespace: jumar
spec:
  replicas: 1
  selector:
    matchLabels: {app: jumar-router}
  template:
    metadata:
      labels: {app: jumar-router}
    spec:
      serviceAccountName: jumar-router
      terminationGracePeriodSeconds: 140
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: router
          image: sglang-router
          imagePullPolicy: IfNotPresent
          command: [python, -m, sglang_router.launch_router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=cache_aware
            - --service-discovery
            - --service-discovery-namespace=jumar
            - --service-discovery-port=8000
            - --selector=app=jumar
            - --health-check-interval-secs=5
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          # It is ready while it has a healthy server, and is not restarted for having none.
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 15
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: jumar-router
  namespace: jumar
spec:
  selector: {app: jumar-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
