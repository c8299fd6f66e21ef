# A pool of daemons on nodes without GPUs, and two trainer pods that divide their requests among
# them. The script calls h5feed.connect(NAME, spread=True). Make the token first:
#
#   h5feed token feed.token
#   kubectl create secret generic h5feed-pool --from-file=token=feed.token
#
# Set the images, the volume claim, the config, the script and the resources. H5FEED_ADDRESS must
# list each of the replicas.

apiVersion: v1
kind: ConfigMap
metadata:
  name: h5feed-pool
data:
  feed.toml: |
    [server]
    workers = 16
    memory = "24GiB"
    cache_size = "100GiB" # Below the volume's sizeLimit, at which the pod would be evicted.

    [datasets.train]
    files = "/data/train-*.h5"
---
# Each daemon has a name of its own. A balancer would send all of a connection to one of them.
apiVersion: v1
kind: Service
metadata:
  name: h5feed-pool
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A trainer waits for a daemon that is loading.
  selector:
    app.kubernetes.io/name: h5feed-pool
  ports:
    - { name: feed, port: 7555 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: h5feed-pool
spec:
  serviceName: h5feed-pool
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: h5feed-pool
  template:
    metadata:
      labels:
        app.kubernetes.io/name: h5feed-pool
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9555"
    spec:
      automountServiceAccountToken: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: nvidia.com/gpu.present, operator: NotIn, values: ["true"] }
      securityContext:
        fsGroup: 10001 # This lets the daemon read the token.
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: h5feed
          image: registry.example.com/h5feed:0.2.0
          args:
            - /etc/h5feed/feed.toml
            - --listen=tcp://*:7555
            - --token-file=/etc/h5feed-token/token
          ports:
            - { name: feed, containerPort: 7555 }
            - { name: metrics, containerPort: 9555 }
          resources:
            requests: { cpu: "16", memory: 28Gi, ephemeral-storage: 110Gi }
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
            - { name: token, mountPath: /etc/h5feed-token, readOnly: true }
            - { name: data, mountPath: /data, readOnly: true }
      volumes:
        - name: sockets
          emptyDir: {}
        - name: cache
          emptyDir: { sizeLimit: 110Gi }
        - name: config
          configMap: { name: h5feed-pool }
        - name: token
          secret: { secretName: h5feed-pool, defaultMode: 0440 }
        - name: data
          persistentVolumeClaim: { claimName: training-data, readOnly: true }
---
apiVersion: v1
kind: Service
metadata:
  name: pool-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: pool-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pool-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: pool-train
      restartPolicy: Never
      automountServiceAccountToken: false
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: trainer
          image: registry.example.com/trainer:1.0
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=pool-train-0.pool-train
            - --master-port=29500
            - train.py
          env:
            - name: H5FEED_ADDRESS
              value: "tcp://h5feed-pool-0.h5feed-pool:7555,\
                tcp://h5feed-pool-1.h5feed-pool:7555,\
                tcp://h5feed-pool-2.h5feed-pool:7555"
            - name: H5FEED_TOKEN
              valueFrom:
                secretKeyRef: { name: h5feed-pool, key: token }
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 1
