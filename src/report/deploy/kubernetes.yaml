# For `kubectl apply -f`: {{ heading | safe }}.
{%- if not is_exact_image %}
# The measured vLLM is no numbered release: set the image to your own build of it.
{%- endif %}
{%- if folder %}
# The model is a local folder: mount it at the same path, as any other file that a flag names.
{%- endif %}
{%- if secrets %}
# First create the Secret {{ name | safe }}, with these keys: {{ secrets | join(", ") | safe }}.
{%- endif %}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ name }}
spec:
  replicas: {{ replicas }} # {% if is_sized %}for capacity.target-rate{% else %}give capacity.target-rate to have this sized{% endif %}
  progressDeadlineSeconds: {{ allowance_s + 600 }}
  selector:
    matchLabels:
      app: {{ name }}
  template:
    metadata:
      labels:
        app: {{ name }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "{{ port }}"
    spec:
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: {{ image }}
          command: ["vllm", "serve"]
          args:
{%- for word in kubernetes.args %}
            - {{ word }}
{%- endfor %}
{%- if secrets or needs_hub_token or kubernetes.env %}
          env:
{%- endif %}
{%- for secret in secrets %}
            - name: {{ secret }}
              valueFrom:
                secretKeyRef: {name: {{ name }}, key: {{ secret }}}
{%- endfor %}
{%- if needs_hub_token %}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ name }}, key: HF_TOKEN, optional: true}
{%- endif %}
{%- for variable, value in kubernetes.env %}
            - name: {{ variable }}
              value: {{ value }}
{%- endfor %}
          ports:
            - {name: http, containerPort: {{ port }}}
{%- if gpu_resource %}
          resources:
            limits:
              {{ gpu_resource | safe }}: {{ gpus }}
{%- endif %}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          startupProbe: # the measured start took {{ start | safe }}; raise this for a slow download
            httpGet: {path: {{ health }}, port: http}
            periodSeconds: {{ probe_period_s }}
            failureThreshold: {{ probes }}
          readinessProbe:
            httpGet: {path: {{ health }}, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: {{ health }}, port: http}
            periodSeconds: {{ probe_period_s }}
            timeoutSeconds: 10
            failureThreshold: 6
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ shared_memory_gib }}Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ name }}
  labels:
    app: {{ name }}
spec:
  selector:
    app: {{ name }}
  ports:
    - {name: http, port: {{ port }}, targetPort: http}
