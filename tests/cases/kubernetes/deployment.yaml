apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 1
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat, tier: inference}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: node}
      securityContext: {runAsUser: 1000, runAsNonRoot: true}
      containers:
        - name: proxy
          image: vllm/vllm-openai:v0.35.0
          command: [sleep, 1d]
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [vllm, serve]
          args:
            - m
            - --max-num-seqs
            - "1"
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hub, key: token}
          ports:
            - containerPort: 8000
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 2
            initialDelaySeconds: 10
          securityContext: {readOnlyRootFilesystem: true}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 1Gi}
            requests: {cpu: 10m, memory: 50Mi}
          volumeMounts:
            - {name: hub, mountPath: /etc/hub}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: hub
          secret: {secretName: hub, defaultMode: 0444}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  selector: {tier: inference}
  ports:
    - port: 8000
