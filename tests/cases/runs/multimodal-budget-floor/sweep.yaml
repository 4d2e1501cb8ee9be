model: ./model
server:
  command: ./stand-in.sh
  hardware: {gpu: H100, count: 1}
workload: {input-len: 3000, output-len: 32}
slo: {p99-itl: 12ms}
sweep: auto
auto: {max-starts: 6}
search: {max-trial-time: 3s}
