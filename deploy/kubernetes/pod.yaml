# A trainer that uses its node's daemon. Its image needs torch and the commpool wheel, and its
# namespace must allow hostPath volumes.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  restartPolicy: Never
  runtimeClassName: nvidia
  containers:
    - name: trainer
      image: your-trainer:1.0
      command: [torchrun, --standalone, --nproc-per-node, "2", train.py]
      resources:
        limits:
          nvidia.com/gpu: 2
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: commpool
          mountPath: /run/commpool/public
          readOnly: true
        - name: shm
          mountPath: /dev/shm
  volumes:
    # The directory, because a restarted daemon makes a new socket. Only public/, because its parent
    # holds the operator's socket. The pod waits to start until the daemon has made it.
    - name: commpool
      hostPath:
        path: /run/commpool/public
        type: Directory
    # For NCCL and data loaders. commpool itself puts nothing there.
    - name: shm
      emptyDir:
        medium: Memory
