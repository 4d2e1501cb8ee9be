# For `kubectl apply -f`: {{ heading | safe }}.
{%- if not is_exact_image %}
# The measured {{ engine | safe }} is no numbered release: set the image to your own build of it.
{%- endif %}
{%- if folder %}
# The model is a local folder: mount it at the same path, as any other file that a flag names.
{%- endif %}
{%- if left_out %}
# These variables of the measured server name its machine's files, and are left out: {{ left_out | join(", ") | safe }}.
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
  strategy:
    rollingUpdate:
      maxSurge: 1
{%- if replicas > 1 %}
      maxUnavailable: 1 # so that an update also goes on where no GPU is free
{%- else %}
      maxUnavailable: 0 # the only replica stays up, so an update needs a free GPU; 1 trades that for a pause
{%- endif %}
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
      terminationGracePeriodSeconds: {{ grace_s }} # above the preStop sleep and the time for open requests together
{%- if gpu_label %}
      nodeSelector: # the measured GPU, by the label of NVIDIA's GPU operator; a cloud may have its own
        nvidia.com/gpu.product: {{ gpu_label }}
{%- elif gpu_resource %}
      # The GPU's model was not measured. Add a nodeSelector for the one that this is sized for.
{%- endif %}
      containers:
        - name: {{ program[0] | safe }}
          image: {{ image }}
          command: [{{ program[0] }}, {{ program[1] }}]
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
          resources:
            requests: {cpu: {{ resources.cores }}, memory: {{ resources.memory_gib }}Gi}
{%- if gpu_resource %}
            limits:
              {{ gpu_resource | safe }}: {{ gpus }}
{%- endif %}
          lifecycle:
            preStop: # requests still come until every node knows that the pod is leaving
              exec: {command: [sleep, "{{ pre_stop_s }}"]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
            {%- if access.tls_files %}
            - {name: tls, mountPath: /etc/vllm-tls, readOnly: true}
            {%- endif %}
          startupProbe: # the measured start took {{ start | safe }}, and this also allows for a slow download
            {{ probe | safe }}
            periodSeconds: {{ probe_period_s }}
            timeoutSeconds: 5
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
          emptyDir: {medium: Memory, sizeLimit: {{ resources.shared_memory_gib }}Gi}
        - name: cache # a download outlives a restart; a PersistentVolumeClaim would also outlive the pod
          emptyDir: {}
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
{%- if router %}
    matchExpressions:
      - {key: app, operator: In, values: [{{ name }}, {{ name ~ "-router" }}]}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: {{ name ~ "-router" }}}}
{%- else %}
    matchLabels:
      app: {{ name }}
{%- endif %}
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
    app: {{ (name ~ "-router") if router else name }}
  ports:
    - {name: http, port: {{ port }}, targetPort: http}
{%- if router %}
{%- set own = name ~ "-router" %}
---
# The fleet is sized for this router, which keeps a conversation or a prefix on one replica. A second one would not know its choices.
{%- if access.has_tls %}
# It speaks plain HTTP to the replicas: move their TLS in front of it.
{%- endif %}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ own }}
spec:
  replicas: 1
  selector:
    matchLabels:
      app: {{ own }}
  template:
    metadata:
      labels:
        app: {{ own }}
    spec:
      serviceAccountName: {{ own }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ grace_s }}
      containers:
        - name: router
          image: vllm/vllm-router:v0.1.17
          command: [vllm-router]
          args: [--host, 0.0.0.0, --port, "{{ port }}",
            --policy, cache_aware, --cache-threshold, {{ router.cache_threshold }}, --balance-abs-threshold, {{ router.spread }}, --balance-rel-threshold, "1.1",
            --service-discovery, --selector, {{ "app=" ~ name }}, --service-discovery-port, "{{ port }}", --service-discovery-namespace, $(NAMESPACE)]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: {{ port }}}
          resources:
            requests: {cpu: 2, memory: 2Gi}
          lifecycle:
            preStop: # open requests end during this
              exec: {command: [sleep, "{{ grace_s - 15 }}"]}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ own }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ own }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ own }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ own }}}
subjects:
  - {kind: ServiceAccount, name: {{ own }}}
{%- endif %}
