# The sweep that nightly.sh runs. Put your own model, traffic and budget here.
model: meta-llama/Llama-3.1-8B-Instruct

server:
  args:
    max-model-len: 4096

sweep:
  max-num-seqs: [64, 128, 256]
  max-num-batched-tokens: [1024, 2048, 4096, 8192]

workload:
  input-len: 1024
  output-len: 128

slo:
  p95-ttft: 300ms
  p99-tpot: 30ms

search:
  strategy: guided
  warm-start: results/nightly/latest # missing on the first night, which only warns
  time-limit: 4h
