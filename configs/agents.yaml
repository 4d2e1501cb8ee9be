# Coding agents: a long system prompt that all share, and a history that grows by a tool's result in every turn.
# The capacity ends where the histories no longer fit the KV cache, so the layout and an FP8 cache matter most.
# To replay recorded agents, put `dataset: FOLDER` with Weka traces in place of all the keys under `workload`.
model: Qwen/Qwen3-Coder-30B-A3B-Instruct

sweep: auto
auto:
  allow: [kv-fp8]

workload:
  input-len: 14000-18000
  cache-hit-pct: 75
  output-len: {50-400: 85%, 400-1500: 15%}
  conversations:
    turns: 4-20
    turn-len: {100-1000: 75%, 1000-4000: 25%}
    think-time: 10s

slo:
  p95-ttft: 3s
  p95-tpot: 40ms
