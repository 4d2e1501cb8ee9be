apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  replicas: 1
  template:
    spec:
      containers:
        - name: vllm
          image: registry.example/vllm:7
          command: ["vllm", "serve"]
          args: ["org/m", "--enforce-eager", "--max-num-seqs", "1", "--max-model-len", "4096"]
          env: [{name: VLLM_USE_DEEP_GEMM, value: "0"}, {name: TZ, value: UTC}]
          resources:
            limits: {nvidia.com/gpu: 1}
