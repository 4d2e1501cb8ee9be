# For `vllm serve --config`: seqs-8_tokens-64. vLLM 0.32.0 on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
enforce-eager: true
dtype: float32
max-model-len: 1024
kv-cache-memory-bytes: 536870912
distributed-executor-backend: uni
max-num-seqs: 8
max-num-batched-tokens: 64
