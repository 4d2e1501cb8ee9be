# For `kubectl apply -f`: seqs-8_tokens-64. vLLM 0.32.0 on a CPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "vllm-smollm2-135m-instruct"
spec:
  replicas: 1 # give capacity.target-rate to have this sized
  progressDeadlineSeconds: 1000
  selector:
    matchLabels:
      app: "vllm-smollm2-135m-instruct"
  template:
    metadata:
      labels:
        app: "vllm-smollm2-135m-instruct"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: "vllm/vllm-openai-cpu:v0.32.0"
          command: ["vllm", "serve"]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--enforce-eager"
            - "--dtype"
            - "float32"
            - "--max-model-len"
            - "1024"
            - "--kv-cache-memory-bytes"
            - "536870912"
            - "--distributed-executor-backend"
            - "uni"
            - "--max-num-seqs"
            - "8"
            - "--max-num-batched-tokens"
            - "64"
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: "vllm-smollm2-135m-instruct", key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          startupProbe: # the measured start took 33.3 s; raise this for a slow download
            httpGet: {path: "/health", port: http}
            periodSeconds: 10
            failureThreshold: 40
          readinessProbe:
            httpGet: {path: "/health", port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/health", port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: "vllm-smollm2-135m-instruct"
  labels:
    app: "vllm-smollm2-135m-instruct"
spec:
  selector:
    app: "vllm-smollm2-135m-instruct"
  ports:
    - {name: http, port: 8000, targetPort: http}
