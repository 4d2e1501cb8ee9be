#!/bin/sh
# The simulator, which refuses as vLLM does when one image has more tokens than a step.
tokens=$(echo "$*" | sed -n 's/.*--max-num-batched-tokens \([0-9]*\).*/\1/p')
echo "${tokens:=8192}" >>starts.txt
if [ "$tokens" -lt 2496 ]; then
  echo "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger than max_num_batched_tokens ($tokens)."
  exit 1
fi
exec servetune sim serve "$@" --sim-speed 4
