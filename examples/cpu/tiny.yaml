# Real vLLM on a CPU, with a two-layer model and no weights. About ten minutes on two cores:
#   examples/cpu/install-vllm.sh target/vllm-cpu
#   PATH="$PWD/target/vllm-cpu/bin:$PATH" servetune run examples/cpu/tiny.yaml
model: ../../target/vllm-cpu/tiny-llama

server:
  args:
    load-format: dummy
    enforce-eager: true
    dtype: float32 # many CPUs have no bfloat16, and are several times slower with it
    max-model-len: 1024
    kv-cache-memory-bytes: 256M
    distributed-executor-backend: uni

sweep:
  max-num-seqs: [1, 16]
  max-num-batched-tokens: [32, 512]

workload:
  input-len: 256
  output-len: 32
  cache-hit-pct: 50 # one block of 128 tokens
  temperature: 0 # sampling costs a CPU more than a small model does

slo:
  p90-e2el: 1s # a shared CPU is too noisy for a p99

search:
  max-trial-time: 30s
