# Every other file here starts this baseline, each in its own way.
model: org/m
server: {simulate: h100-8b}
baseline: {max-num-seqs: 1, enforce-eager: true, max-model-len: 4096, env.VLLM_USE_DEEP_GEMM: 0}
sweep:
  max-num-seqs: [64]
  max-model-len: [4096]
  tensor-parallel-size: [2]
  enable-prefix-caching: [false]
  compilation-config: [{mode: 3, cudagraph_mode: FULL}]
  env.VLLM_MOE_DP_CHUNK_SIZE: [512]
workload: {input-len: 100, output-len: 16}
slo: {p90-e2el: 600ms}
search: {rates: [50], max-trial-time: 1s}
capacity: {target-rate: 140}
