# One daemon on each node. Trainers on that node reach it through the host's /run/h5feed.
# Set the image, the volume claim, the config, the cache's disk and the resources.

apiVersion: v1
kind: ConfigMap
metadata:
  name: h5feed
data:
  feed.toml: |
    [server]
    workers = 8
    memory = "24GiB"
    cache_size = "100GiB" # The default could fill the disk until the node evicts pods.

    [datasets.train]
    files = "/data/train-*.h5"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: h5feed
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: h5feed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: h5feed
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9555"
    spec:
      automountServiceAccountToken: false
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      initContainers:
        # Kubernetes makes a host folder for root, and fsGroup does not apply to it.
        - name: host-folders
          image: registry.example.com/h5feed:0.2.0
          command: [chown, "10001:10001", /run/h5feed, /var/cache/h5feed]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: sockets, mountPath: /run/h5feed }
            - { name: cache, mountPath: /var/cache/h5feed }
      containers:
        - name: h5feed
          image: registry.example.com/h5feed:0.2.0
          args: [/etc/h5feed/feed.toml]
          ports:
            - { name: metrics, containerPort: 9555 }
          # The cache and the trainers' batches count against this container, so it needs
          # `memory` and room for the workers themselves.
          resources:
            requests: { cpu: "8", memory: 28Gi }
            limits: { memory: 28Gi }
          startupProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: sockets, mountPath: /run/h5feed }
            - { name: cache, mountPath: /var/cache/h5feed }
            - { name: config, mountPath: /etc/h5feed, readOnly: true }
            - { name: data, mountPath: /data, readOnly: true }
      volumes:
        - name: sockets
          hostPath: { path: /run/h5feed, type: DirectoryOrCreate }
        - name: cache
          hostPath: { path: /var/cache/h5feed, type: DirectoryOrCreate }
        - name: config
          configMap: { name: h5feed }
        - name: data
          persistentVolumeClaim: { claimName: training-data, readOnly: true }
