# Replicas of one model. docs/replicas.md says how to make the image and the secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jitllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: jitllm}
  template:
    metadata:
      labels:
        app: jitllm
        # Chooses the metric mapping in inference-pool.values.yml.
        llm-d.ai/engine-type: jitllm
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "4242"
    spec:
      # The Service's variables would be named JITLLM_*, like flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Above the pause before stopping plus -drain.
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        fsGroup: 4242
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: jitllm
          image: jitllm
          args: [serve, -pull, HuggingFaceTB/SmolLM2-360M-Instruct]
          envFrom:
            - secretRef: {name: jitllm}
          ports:
            - {name: http, containerPort: 4242}
          # Threads and the memory budget follow the limits.
          resources:
            limits: {cpu: "4", memory: 4Gi}
          # The port opens only once the model is loaded.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # Not /health: a restart cures neither a drain nor a broken model.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Routers need a moment to stop sending what a draining server would refuse.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/jitllm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: jitllm
spec:
  selector: {app: jitllm}
  ports:
    - {name: http, port: 4242, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jitllm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: jitllm}
