# For the Prometheus Operator, which does not read the pod's scrape annotations: {{ heading | safe }}.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ name }} # add the label by which your Prometheus selects monitors, such as `release`
spec:
  selector:
    matchLabels:
      app: {{ name }}
  podMetricsEndpoints:
    - port: http
      path: {{ metrics }}
      interval: 15s
{%- if access.has_tls %}
      scheme: https # add a tlsConfig that trusts the server's certificate
{%- endif %}
