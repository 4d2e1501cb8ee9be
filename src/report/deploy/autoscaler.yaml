# For KEDA: {{ heading | safe }}.
# At the recommended rate one replica had {{ operation.mean_requests }} requests running or waiting. Kubernetes tolerates 10% more
# than the threshold before it adds one, so the threshold is that much lower, and lower again by the headroom and by any burst.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ name }}
spec:
  scaleTargetRef:
    name: {{ name }}
  minReplicaCount: {{ operation.least_replicas }} # a start took {{ start | safe }}, so keep enough for the load that can come in that time
  maxReplicaCount: {{ most_replicas }} # set this to what your GPUs allow
  fallback: # while Prometheus gives no answer
    failureThreshold: 3
    replicas: {{ replicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies: # a queue keeps growing while replicas start, and must not call for ever more
            - {type: Percent, value: 100, periodSeconds: {{ [[start_s, 60] | max, 1800] | min }}}
        scaleDown:
          stabilizationWindowSeconds: {{ [allowance_s, 3600] | min }}
          policies: # requests pile up faster than the load grows, so a proportional step down would go too far
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090 # set this to your Prometheus
        # If another deployment serves the same name, add a label that tells them apart.
        query: {{ query }}
        ignoreNullValues: "false" # missing metrics are not an idle fleet
        threshold: "{{ operation.scaling_target }}"
