# Chat: the highest rate at which answers begin soon and flow smoothly, and what 400 req/s would cost.
model: meta-llama/Llama-3.1-8B-Instruct

server:
  args:
    max-model-len: 4096

sweep:
  max-num-seqs: [64, 128, 256]
  max-num-batched-tokens: [512, 1024, 2048, 4096, 8192]
  kv-cache-dtype: [null, fp8]

baseline: true # vLLM's defaults

workload:
  input-len: 200-2000
  output-len: 50-400

slo:
  p95-ttft: 300ms
  p99-tpot: 30ms

search:
  strategy: guided
  time-limit: 3h

capacity:
  target-rate: 400
  headroom: 20%
  gpu-hour-cost: 2.5
