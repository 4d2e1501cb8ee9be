#!/bin/sh
# Saved on Windows.
VLLM_USE_DEEP_GEMM=0 vllm serve org/m --max_num_seqs=1 --enforce-eager --max-model-len 4096
