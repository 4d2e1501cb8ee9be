# Real vLLM on a CPU, with real weights. This sweep made results/sample. Install vLLM as tiny.yaml says.
model: HuggingFaceTB/SmolLM2-135M-Instruct

server:
  args:
    enforce-eager: true
    dtype: float32 # many CPUs have no bfloat16, and are several times slower with it
    max-model-len: 1024
    kv-cache-memory-bytes: 512M
    distributed-executor-backend: uni

sweep:
  max-num-seqs: [1, 8]
  max-num-batched-tokens: [64, 512]

workload:
  input-len: 256
  output-len: 8
  cache-hit-pct: 50
  temperature: 0 # sampling costs a CPU more than a small model does

slo:
  p90-e2el: 4s

search:
  max-trial-time: 45s
