# Production. Ask before you edit.
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat, namespace: ml}
spec:
  replicas: 1 # one for now
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      containers:
        - name: proxy
          image: envoyproxy/envoy:v1.30
          args: ["--concurrency", "1"]
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args:
            - org/m
            - --max-num-seqs
            - "1"
            - --enforce-eager # graphs ran out of memory once
            # The longest that clients send.
            - --max-model-len
            - "4096"
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hub, key: token}
            - name: VLLM_USE_DEEP_GEMM
              value: "0"
          resources:
            requests:
              cpu: 1
              nvidia.com/gpu: 1
            limits:
              nvidia.com/gpu: 1
---
apiVersion: v1
kind: Service
metadata: {name: chat}
spec:
  ports: [{port: 8000}]
