# Offline work: the most tokens a second for each GPU, whatever the latency.
model: meta-llama/Llama-3.1-8B-Instruct

server:
  args:
    max-model-len: 4096
    load-format: dummy # starts sooner, and a dense model runs at the same speed

sweep:
  max-num-seqs: [128, 256, 512]
  max-num-batched-tokens: [2048, 4096, 8192]

workload:
  input-len: 4000
  output-len: 16
