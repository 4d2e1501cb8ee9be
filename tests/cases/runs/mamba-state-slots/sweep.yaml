model: ./model
server:
  command: ./stand-in.sh
  hardware: {gpu: H100, count: 1}
workload: {input-len: 1000, output-len: 16}
slo: {p95-e2el: 200ms}
sweep: auto
auto: {max-starts: 4}
search: {max-trial-time: 3s}
