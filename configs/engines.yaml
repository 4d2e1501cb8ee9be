# Should we upgrade vLLM, or switch to SGLang? Each server gets its own best flags. See docs/engines.md.
model: Qwen/Qwen3-32B

server:
  args: {max-model-len: 8192}

servers:
  today: {command: /opt/vllm-0.32/bin/vllm serve}
  next: {command: /opt/vllm-0.35/bin/vllm serve}
  sglang: {command: /opt/sglang/bin/sglang serve}

sweep:
  - tensor-parallel-size: [2, 4]
    max-num-batched-tokens: [2048, 8192]
  - server: sglang
    tensor-parallel-size: [2, 4]
    enable-mixed-chunk: true

workload: {input-len: 2000, output-len: 300}
slo: {p95-ttft: 2s, p95-tpot: 50ms}
