# Two trainer pods under torchrun, each fed by its node's daemon. They mount no data.
# Set the image, which needs h5feed and PyTorch, the script and the resources.

apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      securityContext:
        supplementalGroups: [10001] # The socket admits this group.
      containers:
        - name: trainer
          image: registry.example.com/trainer:1.0
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - train.py
          env:
            - name: H5FEED_ADDRESS
              value: ipc:///run/h5feed/feed.sock
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - { name: sockets, mountPath: /run/h5feed, readOnly: true }
      volumes:
        - name: sockets
          hostPath: { path: /run/h5feed, type: Directory }
