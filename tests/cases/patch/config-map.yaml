apiVersion: v1
kind: ConfigMap
metadata: {name: chat}
data:
  SEQS: "1"
  VLLM_USE_DEEP_GEMM: "0"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  replicas: 1
  template:
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          envFrom:
            - configMapRef: {name: chat}
          args: [
            "org/m",
            "--max-num-seqs", "$(SEQS)",
            "--enforce-eager",
            "--max-model-len", "4096"
          ]
          resources:
            limits:
              nvidia.com/gpu: 1
