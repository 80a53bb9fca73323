# Two replicas behind HAProxy. docs/team.md lists what to create first. Needs Kubernetes 1.29 or later.
# The lines marked gRPC may be left out, if adapters send their files over HTTP.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replica
spec:
  serviceName: replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: agspec-replica}
  template:
    metadata:
      labels: {app: agspec-replica}
      # The sidecar's metrics. A pod can name only one port, so the Service names vLLM's.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      enableServiceLinks: false
      initContainers:
        # A native sidecar: it starts before vLLM, stops after it, and restarts alone. It has no
        # readiness probe, since its faults must not take the replica out of service.
        - name: agspec
          image: agspec
          restartPolicy: Always
          command: [agspec-sidecar, run]
          env:
            - {name: AGSPEC_SOCKET, value: /run/agspec/sidecar.sock}
            - {name: AGSPEC_TCP, value: "0.0.0.0:7000"}  # gRPC
            - {name: AGSPEC_TLS_CERT, value: /etc/agspec/tls.crt}  # gRPC
            - {name: AGSPEC_TLS_KEY, value: /etc/agspec/tls.key}  # gRPC
            - {name: AGSPEC_TOKEN_FILE, value: /etc/agspec/token}  # gRPC
            - {name: AGSPEC_METRICS, value: "0.0.0.0:9090"}
            - {name: AGSPEC_MAX_MEMORY, value: 8GiB}
          ports:
            - {name: events, containerPort: 7000}  # gRPC
            - {name: metrics, containerPort: 9090}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 30
            periodSeconds: 30
          resources:
            requests: {cpu: "2", memory: 10Gi}
            limits: {memory: 10Gi}
          volumeMounts:
            - {name: sockets, mountPath: /run/agspec}
            - {name: credentials, mountPath: /etc/agspec, readOnly: true}  # gRPC
      containers:
        - name: vllm
          image: agspec
          command: [vllm, serve, Qwen/Qwen3-Coder-30B-A3B-Instruct]
          args:
            # The model's own 262,144 would leave an 80 GB GPU too little cache to start.
            - --max-model-len=131072
            - --enable-auto-tool-choice
            - --tool-call-parser=qwen3_coder
            - --scheduler-cls=agspec_adapters.vllm.scheduler.Scheduler
            - --worker-cls=agspec_adapters.vllm.v2.Worker
            - '--speculative-config={"method": "agspec", "num_speculative_tokens": 64}'
            - --middleware=agspec_adapters.vllm.middleware.Middleware
          env:
            - {name: AGSPEC_SOCKET, value: /run/agspec/sidecar.sock}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: agspec-api, key: key, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          # A busy engine is slow to answer, so each probe waits as long as the router's check does.
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 30
            failureThreshold: 360  # An hour, as the first start downloads the model.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 30
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 30
            periodSeconds: 30
          resources:
            requests: {cpu: "6", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: sockets, mountPath: /run/agspec}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {name: credentials, secret: {secretName: agspec}}  # gRPC
  volumeClaimTemplates:
    # The weights and vLLM's compiled code. They outlive the pod.
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: replicas
  # vLLM's metrics, which hold the plugin's.
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # The router checks health itself. A pod that is slow to answer must keep its name.
  selector: {app: agspec-replica}
  ports:
    - {name: http, port: 8000}
    - {name: events, port: 7000}  # gRPC
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  selector:
    matchLabels: {app: agspec-router}
  template:
    metadata:
      labels: {app: agspec-router}
    spec:
      containers:
        - name: haproxy
          image: haproxy:lts
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: COMPLETIONS_BIND, value: ":8000"}
            - {name: EVENTS_BIND, value: ":7000"}  # gRPC
            - {name: TLS_PEM, value: /etc/agspec/tls.pem}  # gRPC
            - {name: TLS_CA, value: /etc/agspec/tls.crt}  # gRPC
            - {name: ENGINE_1, value: "replica-0.replicas.$(NAMESPACE).svc.cluster.local:8000"}
            - {name: ENGINE_2, value: "replica-1.replicas.$(NAMESPACE).svc.cluster.local:8000"}
            - {name: SIDECAR_1, value: "replica-0.replicas.$(NAMESPACE).svc.cluster.local:7000"}  # gRPC
            - {name: SIDECAR_2, value: "replica-1.replicas.$(NAMESPACE).svc.cluster.local:7000"}  # gRPC
          readinessProbe:
            httpGet: {path: /router-health, port: 8000}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
            - {name: credentials, mountPath: /etc/agspec, readOnly: true}  # gRPC
      volumes:
        - {name: config, configMap: {name: agspec-router}}
        - {name: credentials, secret: {secretName: agspec}}  # gRPC
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: agspec-router}
  sessionAffinity: ClientIP  # Each router remembers by itself which sessions have moved.
  ports:
    - {name: http, port: 8000}
    - {name: events, port: 7000}  # gRPC
