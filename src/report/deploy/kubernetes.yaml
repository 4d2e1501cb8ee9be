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
{%- if access.tls_files %}
# First create the Secret {{ name | safe }}-tls from today's files, with these keys: {{ access.tls_files | map(attribute="key") | join(", ") | safe }}.
{%- endif %}
{%- set probe %}
{%- if access.checks_clients %}tcpSocket: {port: http}
{%- else %}httpGet: {path: {{ health }}, port: http{% if access.has_tls %}, scheme: HTTPS{% endif %}}
{%- endif %}
{%- endset %}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ name }}
spec:
  replicas: {{ replicas }} # {{ replicas_reason | safe }}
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
            {%- if access.tls_files %}
            - {name: tls, mountPath: /etc/vllm-tls, readOnly: true}
            {%- endif %}
          startupProbe: # the measured start took {{ start | safe }}; raise this for a slow download
            {{ probe | safe }}
            periodSeconds: {{ probe_period_s }}
            failureThreshold: {{ probes }}
          readinessProbe:
            {{ probe | safe }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            {{ probe | safe }}
            periodSeconds: {{ probe_period_s }}
            timeoutSeconds: 10
            failureThreshold: 6
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ shared_memory_gib }}Gi}
        {%- if access.tls_files %}
        - name: tls
          secret: {secretName: {{ name ~ "-tls" }}}
        {%- endif %}
{%- if access.is_local %}
---
# Today's server can be reached only from its own machine, so this one takes no traffic until you allow its clients here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ name }}
spec:
  podSelector:
    matchLabels:
      app: {{ name }}
  policyTypes: [Ingress]
{%- endif %}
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
