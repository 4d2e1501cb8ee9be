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
          command: [/bin/sh, -c]
          args:
            - |
              # No kernels are built at run time.
              export VLLM_USE_DEEP_GEMM=0
              exec vllm serve org/m \
                --max-num-seqs 1 \
                --max-model-len 4096 \
                --enforce-eager
          resources:
            limits:
              nvidia.com/gpu: 1
