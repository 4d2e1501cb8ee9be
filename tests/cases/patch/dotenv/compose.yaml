services:
  chat:
    image: vllm/vllm-openai:${TAG}
    environment:
      - VLLM_USE_DEEP_GEMM=0
    command: ["org/m", "--max-num-seqs", "${SEQS}", "--max-model-len", "4096", "--enforce-eager"]
