apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: chat
spec:
  selector:
    matchLabels:
      app: chat
  template:
    spec:
      containers:
      - args:
        - '--model=org/m'
        - '--max-num-seqs=1'
        - '--max-model-len=4K'
        - '--enforce-eager'
        env:
        - {name: VLLM_USE_DEEP_GEMM, value: '0'}
        image: vllm/vllm-openai:v0.35.0
        name: vllm
        resources: {limits: {nvidia.com/gpu: '1'}}
