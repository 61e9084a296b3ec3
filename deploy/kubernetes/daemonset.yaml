# commpoold on every GPU node. Set the image to where you have pushed the Dockerfile's.
apiVersion: v1
kind: Namespace
metadata:
  name: commpool
  labels:
    # hostPID and hostPath need it.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: commpool
  namespace: commpool
data:
  commpool.toml: |
    gpu_limit = "90%"
    host_limit = "50%"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: commpoold
  namespace: commpool
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: commpoold
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A node has room for one daemon: a second would wait in vain for the first one's lock.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: commpoold
    spec:
      # The daemon knows a client by its pid, and its pod by that pid's cgroup. NVML too
      # names a GPU's processes by the host's pids.
      hostPID: true
      # It sees the GPUs through the runtime. Asking for nvidia.com/gpu would take them from jobs.
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      containers:
        - name: commpoold
          image: commpool:0.1.0
          command: [commpoold, --config, /etc/commpool/commpool.toml]
          # Three minutes, since cuInit is slow on a node whose GPUs are cold.
          startupProbe:
            exec: &status
              command: [commpoolctl, status]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            exec: *status
            timeoutSeconds: 5
          livenessProbe:
            exec: *status
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # Host slabs are charged to the pods that fill them.
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            # Root, because the kubelet makes the directory for root, but with no capability.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: run
              mountPath: /run/commpool
            - name: config
              mountPath: /etc/commpool
              readOnly: true
      volumes:
        - name: run
          hostPath:
            path: /run/commpool
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: commpool
