# Short answers behind a long system prompt, most of which is in the prefix cache.
model: meta-llama/Llama-3.1-8B-Instruct

server:
  args:
    max-model-len: 2048
    enable-prefix-caching: true

sweep:
  max-num-seqs: [128, 256]
  max-num-batched-tokens: [512, 1024, 2048, 4096]

workload:
  input-len: 1800 # 1080 shared and 720 unique
  output-len: 20
  cache-hit-pct: 60

slo:
  p99-e2el: 500ms
