#!/bin/sh
# The simulator, which refuses as vLLM does when a hybrid model has only 300 state slots.
seqs=$(echo "$*" | sed -n 's/.*--max-num-seqs \([0-9]*\).*/\1/p')
echo "${seqs:=1024}" >>starts.txt
if [ "$seqs" -gt 300 ]; then
  echo "ValueError: max_num_seqs ($seqs) exceeds available Mamba cache blocks (300)."
  exit 1
fi
exec servetune sim serve "$@" --sim-speed 8
