# For KEDA: seqs-8_tokens-64. vLLM 0.32.0 on a CPU.
# At the recommended rate one replica had 1.79 requests running or waiting. Kubernetes tolerates 10% more
# than the threshold before it adds one, so the threshold is that much lower.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: "vllm-smollm2-135m-instruct"
spec:
  scaleTargetRef:
    name: "vllm-smollm2-135m-instruct"
  minReplicaCount: 1 # a start took 33.3 s, so keep enough for the load that can come in that time
  maxReplicaCount: 16 # set this to what your GPUs allow
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies: # a queue keeps growing while replicas start, and must not call for ever more
            - {type: Percent, value: 100, periodSeconds: 60}
        scaleDown:
          stabilizationWindowSeconds: 400
          policies: # requests pile up faster than the load grows, so a proportional step down would go too far
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090 # set this to your Prometheus
        # If another deployment serves the same name, add a label that tells them apart.
        query: "sum(avg_over_time(vllm:num_requests_running{model_name=\"HuggingFaceTB/SmolLM2-135M-Instruct\"}[1m])) + sum(avg_over_time(vllm:num_requests_waiting{model_name=\"HuggingFaceTB/SmolLM2-135M-Instruct\"}[1m]))"
        threshold: "1.63"
