# One Slurm job for each candidate. Run it from a folder that the nodes share.
model: meta-llama/Llama-3.1-8B-Instruct

slurm:
  partition: gpu
  time: 1h
  max-jobs: 8
  sbatch-args: --cpus-per-task=16 --mem=64G
  setup:
    - module load cuda
    - source ~/vllm/bin/activate

server:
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
