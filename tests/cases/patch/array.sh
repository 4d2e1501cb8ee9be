#!/bin/bash
ARGS=(
  --max-num-seqs "${SEQS:-1}"
  --enforce-eager # slow, but safe
  --max-model-len 4096
)
docker run --rm --gpus all \
  -e VLLM_USE_DEEP_GEMM=0 \
  -p 8000:8000 vllm/vllm-openai:v0.35.0 org/m "${ARGS[@]}"
