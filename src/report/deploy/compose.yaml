# For `docker compose up`: {{ heading | safe }}.
{%- if not is_exact_image %}
# The measured {{ engine | safe }} is no numbered release: set the image to your own build of it.
{%- endif %}
{%- if left_out %}
# These variables of the measured server name its machine's files, and are left out: {{ left_out | join(", ") | safe }}.
{%- endif %}
{%- if replicas > 1 %}
# The fleet needs {{ replicas }} replicas. Compose would give them all the same GPUs, so this is one:
# run it on each machine, or copy the service with other device_ids and ports.
{%- if router %}
# They are sized for a cache-aware router in front of them, such as the one in kubernetes.yaml.
{%- endif %}
{%- endif %}
services:
  {{ name }}:
    image: {{ image }}
    entrypoint: [{{ program[0] }}, {{ program[1] }}]
    command:
{%- for word in compose.args %}
      - {{ word }}
{%- endfor %}
{%- if secrets or needs_hub_token or compose.env %}
    environment: # one without a value is taken from the shell
{%- endif %}
{%- for secret in secrets %}
      {{ secret }}: {{ "${" ~ secret ~ ":?}" }}
{%- endfor %}
{%- if needs_hub_token %}
      HF_TOKEN:
{%- endif %}
{%- for variable, value in compose.env %}
      {{ variable }}: {{ value }}
{%- endfor %}
    ports:
      - "127.0.0.1:{{ port }}:{{ port }}" # drop the address to serve other machines
    shm_size: {{ resources.shared_memory_gib }}gb
    volumes:
      - cache:/root/.cache
{%- if folder %}
      - {type: bind, source: {{ compose_folder }}, target: {{ compose_folder }}, read_only: true}
{%- endif %}
      {%- for file in access.tls_files %}
      - {type: bind, source: {{ file.source }}, target: {{ file.path }}, read_only: true}
      {%- endfor %}
    healthcheck: # the measured start took {{ start | safe }}
      {%- if access.has_tls %}
      test: ["CMD", "python3", "-c", "import socket; socket.create_connection(('127.0.0.1', {{ port }}))"]
      {%- else %}
      test: ["CMD", "python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:{{ port }}{{ health | safe }}')"]
      {%- endif %}
      interval: {{ probe_period_s }}s
      start_period: {{ allowance_s }}s
    stop_grace_period: {{ grace_s }}s
    restart: unless-stopped
{%- if gpu_resource == "nvidia.com/gpu" %}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: {{ gpus }}, capabilities: [gpu]}
{%- elif gpu_resource %}
    devices: [/dev/kfd, /dev/dri]
{%- endif %}
volumes:
  cache:
