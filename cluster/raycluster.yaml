# One cluster for a team's RayJobs: a head that stays, and CPU and GPU workers that come and go.
# docs/kubernetes.md is the guide.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: cm2ray
spec:
  rayVersion: "2.61.0"
  # The operator makes a Secret with a random token, and gives it to the pods and to each RayJob.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600
    securityContext: &container
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    serviceType: ClusterIP
    enableIngress: false
    # Each job's driver runs here, and no other work does.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        securityContext: &pod
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: &image REGISTRY/cm2ray:0.5.0
            securityContext: *container
            envFrom: &credentials
              # Optional, so that a service account with a role for the bucket can take its place.
              - secretRef: {name: cm2ray-s3, optional: true}
              # MLFLOW_TRACKING_URI, and the server's credentials if it needs any.
              - secretRef: {name: cm2ray-mlflow, optional: true}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: &mounts
              - {name: shared-memory, mountPath: /dev/shm}
        # Ray's object store and NCCL need more than a container's 64 MB.
        volumes: &volumes
          - name: shared-memory
            emptyDir: {medium: Memory}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: *pod
          containers:
            - name: ray-worker
              image: *image
              securityContext: *container
              envFrom: *credentials
              resources:
                requests: {cpu: "8", memory: 32Gi}
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: *mounts
          volumes: *volumes
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: *pod
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              securityContext: *container
              envFrom: *credentials
              resources:
                requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
              volumeMounts: *mounts
          volumes: *volumes
---
# torch's rendezvous and NCCL take no token. So only the cluster's own pods may reach the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cm2ray-workers
spec:
  podSelector:
    matchLabels: {ray.io/cluster: cm2ray, ray.io/node-type: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: cm2ray}
