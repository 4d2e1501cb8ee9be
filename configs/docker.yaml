# Each candidate in a Docker container. Such a command has run with Podman, not with Docker itself.
# The host's network keeps the server on loopback. The image's entry point is `vllm serve`; pin its tag.
# To share servers, also mount the results folder under the same path.
model: meta-llama/Llama-3.1-8B-Instruct

server:
  command: >-
    docker run --rm --name servetune-{id} --gpus '"device={gpus}"' --network host --ipc host
    {env} -e HF_TOKEN
    -v ${HOME}/.cache/huggingface:/root/.cache/huggingface
    -v ${HOME}/.cache/vllm:/root/.cache/vllm
    vllm/vllm-openai:latest
  stop-command: docker rm --force servetune-{id}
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
