# Real vLLM against real SGLang on a CPU, with a two-layer model and no weights. About ten minutes on two cores:
#   examples/cpu/install-vllm.sh target/vllm-cpu
#   PATH="$PWD/target/vllm-cpu/venv/bin:$PATH" examples/cpu/install-sglang.sh target/sglang-cpu
#   PATH="$PWD/target/vllm-cpu/bin:$PWD/target/sglang-cpu/bin:$PATH" servetune run examples/cpu/engines.yaml
# It shows how a comparison works, and says nothing about the engines on a GPU.
model: ../../target/vllm-cpu/tiny-llama

server:
  args: {load-format: dummy, dtype: float32, max-model-len: 1024}

servers:
  vllm:
    args: {enforce-eager: true, kv-cache-memory-bytes: 256M, distributed-executor-backend: uni}
  sglang:
    engine: sglang
    # Without the last, its scheduler spins on a core that the load needs.
    args: {device: cpu, attention-backend: torch_native, max-total-tokens: 16384, sleep-on-idle: true}

sweep:
  max-num-seqs: [1, 16]

workload:
  input-len: 256
  output-len: 16
  cache-hit-pct: 50
  temperature: 0

slo:
  p90-e2el: 1500ms

search:
  max-trial-time: 30s
