# For `docker compose up`: seqs-8_tokens-64. vLLM 0.32.0 on a CPU.
services:
  "vllm-smollm2-135m-instruct":
    image: "vllm/vllm-openai-cpu:v0.32.0"
    entrypoint: ["vllm", "serve"]
    command:
      - "HuggingFaceTB/SmolLM2-135M-Instruct"
      - "--enforce-eager"
      - "--dtype"
      - "float32"
      - "--max-model-len"
      - "1024"
      - "--kv-cache-memory-bytes"
      - "536870912"
      - "--distributed-executor-backend"
      - "uni"
      - "--max-num-seqs"
      - "8"
      - "--max-num-batched-tokens"
      - "64"
    environment: # one without a value is taken from the shell
      HF_TOKEN:
    ports:
      - "127.0.0.1:8000:8000" # drop the address to serve other machines
    shm_size: 2gb
    volumes:
      - cache:/root/.cache
    healthcheck: # the measured start took 33.3 s
      test: ["CMD", "python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 400s
    restart: unless-stopped
volumes:
  cache:
