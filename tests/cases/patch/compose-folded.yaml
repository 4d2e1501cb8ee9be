services:
  embed:
    image: vllm/vllm-openai:v0.35.0
    command: org/embedder --max-num-seqs 1 --enforce-eager
  chat:
    image: vllm/vllm-openai:v0.35.0
    environment:
      VLLM_USE_DEEP_GEMM: "0" # see the incident of May
    command: >
      org/m
      --max-num-seqs 1
      --enforce-eager
      --max-model-len 4096
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
