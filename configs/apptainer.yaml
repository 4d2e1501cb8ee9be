# Each candidate in an Apptainer container. Such a command has run with the simulator, not with GPUs.
# Make the image with `apptainer pull vllm.sif docker://vllm/vllm-openai:latest`. The server stays in servetune's
# process tree and inherits its environment, so no stop-command is needed.
model: meta-llama/Llama-3.1-8B-Instruct

server:
  command: >-
    apptainer exec --nv
    --bind ${HOME}/.cache/huggingface --bind ${HOME}/.cache/vllm
    vllm.sif vllm serve
  args:
    max-model-len: 4096

sweep:
  max-num-seqs: [128, 256]
  max-num-batched-tokens: [1024, 4096]

workload:
  input-len: 1024
  output-len: 128

slo:
  p95-ttft: 500ms
