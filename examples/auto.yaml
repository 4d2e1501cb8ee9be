# `sweep: auto` without a GPU. The simulator derives its speed and memory from the model's config, so the figures are
# estimates. For real GPUs, remove `simulate` and `args`, and name a real model.
model: models/llama-70b # a config with the dimensions of Llama 3.1 70B, and no weights

server:
  simulate: auto
  hardware: {gpu: H100, count: 8}
  args: {sim-speed: 4} # four times as fast as the GPUs would be, to keep this short

workload:
  input-len: 400-1200
  output-len: 16

slo:
  p95-e2el: 400ms

baseline: vllm serve --tensor-parallel-size 8 --max-num-seqs 8 --max-model-len 32K

sweep: auto
auto:
  allow: [weights-fp8]

search:
  max-trial-time: 10s
