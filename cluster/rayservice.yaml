# Serves a model on a Ray cluster of its own. docs/serving.md is the guide.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: cm2ray-serve
spec:
  # `args` takes the options of `cm2ray serve`, except for the host and the port.
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: cm2ray
        import_path: cm2ray.serve.deployment:build_application
        route_prefix: /
        args:
          model: s3://BUCKET/runs/continual/model
          device: cpu
          replicas: 2
          threads: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    # Ray's own token, which protects the cluster. Clients of the model never get it.
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      enableIngress: false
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
              securityContext: &container
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              # The application builder reads the token, and Ray may run it in any pod.
              env: &token
                - name: CM2RAY_SERVE_TOKEN
                  valueFrom:
                    secretKeyRef: {name: cm2ray-serve-token, key: token}
              envFrom: &credentials
                - secretRef: {name: cm2ray-s3, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: &mounts
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared-memory
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod
            containers:
              - name: ray-worker
                image: *image
                securityContext: *container
                env: *token
                envFrom: *credentials
                resources:
                  requests: {cpu: "2", memory: 8Gi}
                  limits: {cpu: "2", memory: 8Gi}
                volumeMounts: *mounts
            volumes: *volumes
