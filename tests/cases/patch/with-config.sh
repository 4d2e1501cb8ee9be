#!/bin/bash
export VLLM_USE_DEEP_GEMM=0
exec vllm serve --config serve.yaml
