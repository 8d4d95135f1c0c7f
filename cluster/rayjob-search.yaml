# Runs four trials at a time. If the job fails, `kubectl create` it again: it goes on where it stopped.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: cm2ray-search-
spec:
  clusterSelector: {ray.io/cluster: cm2ray}
  entrypoint: >-
    python /opt/cm2ray/jobs/search.py driveact-fast
    manifest=s3://BUCKET/data/manifest.csv output=s3://BUCKET/runs/search
    modalities=rgb,ir,depth device=gpu workers=1 search.concurrency=4
    cache=s3://BUCKET/cache 'trackers=[mlflow]' name=search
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
