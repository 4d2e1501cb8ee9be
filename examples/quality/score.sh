#!/usr/bin/env bash
# For `quality.command`: prints a server's accuracy on GSM8K, by lm-evaluation-harness (pip install 'lm_eval[api]').
#
#   quality: {command: './score.sh {url} {model}', max-drop: 2%}
#
# TASK, METRIC and LIMIT choose another task, its figure and the number of its questions. Further arguments go to lm_eval.
set -euo pipefail
url=$1 model=$2 task=${TASK:-gsm8k}
shift 2
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

OPENAI_API_KEY=${VLLM_API_KEY:-none} lm_eval --model local-completions --tasks "$task" ${LIMIT:+--limit "$LIMIT"} \
  --model_args "base_url=$url/v1/completions,model=$model,num_concurrent=64,tokenized_requests=False,tokenizer_backend=None" \
  --output_path "$out" "$@" >&2

python3 -c 'import json, sys; print(json.load(open(sys.argv[1]))["results"][sys.argv[2]][sys.argv[3]])' \
  "$(find "$out" -name 'results*.json')" "$task" "${METRIC:-exact_match,strict-match}"
