#!/bin/bash
set -eu
SEQS=1 # raise with care
export VLLM_USE_DEEP_GEMM=0

vllm serve org/m \
  --max-num-seqs "$SEQS" \
  --enforce-eager \
  --max-model-len 4096 \
  --port 8001 > server.log 2>&1 &
wait
