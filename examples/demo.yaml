# A whole sweep on the bundled simulator: no GPU, Python or download. Every figure that it gives is simulated.
model: meta-llama/Llama-3.1-8B-Instruct

server:
  simulate: h100-8b
  gpus: [0, 1, 2] # pretended, so that servers run side by side

sweep:
  max-num-seqs: [8, 16, 64]
  max-num-batched-tokens: [256, 2048]

baseline:
  max-num-seqs: 16
  max-num-batched-tokens: 256

workload:
  input-len: 600
  output-len: 16
  cache-hit-pct: 50

slo:
  p95-e2el: 400ms

search:
  reuse-server: true # candidates share a server, and the best then gets its own
  max-trial-time: 6s # a real sweep leaves this at 10m

capacity:
  target-rate: 400
  headroom: 20%
  gpu-hour-cost: 2.5
