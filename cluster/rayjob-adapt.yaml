# Trains CM3T. If the job fails, `kubectl create` it again: it goes on where it stopped.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: cm2ray-adapt-
spec:
  clusterSelector: {ray.io/cluster: cm2ray}
  entrypoint: >-
    python /opt/cm2ray/jobs/adapt.py cm3t-laptop
    manifest=s3://BUCKET/data/manifest.csv output=s3://BUCKET/runs/adapt
    modalities=rgb,flow device=gpu workers=2 clip.frames=16 clip.size=224
    cache=s3://BUCKET/cache 'trackers=[mlflow]' name=adapt
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: REGISTRY/cm2ray:0.5.0
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
