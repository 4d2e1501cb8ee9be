# Four servers at a time as Kubernetes Jobs, each on up to eight GPUs of one node. See docs/kubernetes.md.
model: meta-llama/Llama-3.1-70B-Instruct

server:
  hardware: {gpu: H100, count: 8}

kubernetes:
  namespace: ml
  image: vllm/vllm-openai:v0.35.0 # or `pod-from: deployment.yaml`, for production's volumes, secrets and placement too

sweep: auto

workload: {input-len: 2000, output-len: 200}
slo: {p95-ttft: 1s, p95-tpot: 50ms}
