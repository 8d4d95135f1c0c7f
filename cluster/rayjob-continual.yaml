# Learns the sensors. If the job fails, `kubectl create` it again: it goes on where it stopped.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: cm2ray-continual-
spec:
  clusterSelector: {ray.io/cluster: cm2ray}
  entrypoint: >-
    python /opt/cm2ray/jobs/continual.py driveact-fast
    manifest=s3://BUCKET/data/manifest.csv output=s3://BUCKET/runs/continual
    modalities=rgb,ir,depth device=gpu workers=2 zero=2
    cache=s3://BUCKET/cache 'trackers=[mlflow]' name=continual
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
