# Prefill and decode on different servers, behind vllm-router 0.1.14. It passes a schema validator,
# and has never been applied to a cluster. Build both images and make the secret as
# docs/disaggregation.md says, set the model, the sizes and your pods' network, and then:
#   kubectl apply -f deploy/kubernetes-split.yaml
# Clients use http://jumar-router.jumar-split:8000/v1.
apiVersion: v1
kind: Namespace
metadata:
  name: jumar-split
---
# The router tells a decode server the address of its partner's pod, so these need no Service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jumar-prefill
  namespace: jumar-split
spec:
  replicas: 2
  selector:
    matchLabels: {app: jumar, role: prefill}
  template:
    metadata:
      labels: {app: jumar, role: prefill}
    spec:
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
            - --disaggregation-mode=prefill
            - --link-certfile=/link/tls.crt
            - --link-keyfile=/link/tls.key
            - --link-ca-certs=/link/ca.crt
          ports:
            - {name: http, containerPort: 8000}
            - {name: management, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: kv, containerPort: 8998}
          resources:
            requests: {cpu: 8, memory: 16Gi}
            limits: {cpu: 8, memory: 16Gi}
          startupProbe:
            httpGet: {path: /health, port: management}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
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
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: link, mountPath: /link, readOnly: true}
      volumes:
        - name: models
          emptyDir: {}
        - name: link
          secret: {secretName: jumar-link, defaultMode: 288}
---
# These need the same image, model and kind of CPU as the others, or they read each prompt again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jumar-decode
  namespace: jumar-split
spec:
  replicas: 2
  selector:
    matchLabels: {app: jumar, role: decode}
  template:
    metadata:
      labels: {app: jumar, role: decode}
    spec:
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
            - --disaggregation-mode=decode
            # The network of the cluster's pods, and the port at which blocks are offered.
            - --kv-peers=10.244.0.0/16:8998
            - --link-certfile=/link/tls.crt
            - --link-keyfile=/link/tls.key
            - --link-ca-certs=/link/ca.crt
          ports:
            - {name: http, containerPort: 8000}
            - {name: management, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: 8, memory: 16Gi}
            limits: {cpu: 8, memory: 16Gi}
          startupProbe:
            httpGet: {path: /health, port: management}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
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
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: link, mountPath: /link, readOnly: true}
      volumes:
        - name: models
          emptyDir: {}
        - name: link
          secret: {secretName: jumar-link, defaultMode: 288}
---
# Only the router may send requests, and only the decode servers may ask for blocks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jumar
  namespace: jumar-split
spec:
  podSelector:
    matchLabels: {app: jumar}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: jumar-router}
      ports: [{port: http}]
    - from:
        - podSelector:
            matchLabels: {app: jumar, role: decode}
      ports: [{port: kv}]
    - ports: [{port: metrics}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: jumar-router
  namespace: jumar-split
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watch-pods
  namespace: jumar-split
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: watch-pods
  namespace: jumar-split
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watch-pods}
subjects:
  - {kind: ServiceAccount, name: jumar-router, namespace: jumar-split}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jumar-router
  namespace: jumar-split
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
        # Later versions lack --pd-disaggregation, and lose the requests of a prefill server that dies.
        - name: router
          image: vllm-router:0.1.14
          imagePullPolicy: IfNotPresent
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --pd-disaggregation
            - --prefill-policy=cache_aware
            - --decode-policy=power_of_two
            - --service-discovery
            - --service-discovery-namespace=jumar-split
            - --service-discovery-port=8000
            - --prefill-selector=role=prefill
            - --decode-selector=role=decode
            - --health-check-interval-secs=1
            - --health-failure-threshold=1
            - --retry-max-retries=12
            - --disable-circuit-breaker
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
  namespace: jumar-split
spec:
  selector: {app: jumar-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
