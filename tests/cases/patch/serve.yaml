# For vllm serve --config.
model: org/m
max_num_seqs: 1 # one at a time
enforce-eager: true
max-model-len: 4096
