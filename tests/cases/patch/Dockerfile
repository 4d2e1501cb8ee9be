FROM vllm/vllm-openai:v0.35.0
ENV VLLM_USE_DEEP_GEMM=0
# The image's entry point is vllm serve.
CMD ["org/m", "--max-num-seqs", "1", "--enforce-eager", "--max-model-len", "4096"]
