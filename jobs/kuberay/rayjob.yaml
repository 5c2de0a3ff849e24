# One run, on a cluster that KubeRay makes for it and then deletes. Needs settings.yaml and the Secret shardsmith-storage.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardsmith
spec:
  # A RayJob cannot retry by exit code, so retry.sh does. It never retries bad data, bad settings or a bug.
  entrypoint: bash /opt/shardsmith/jobs/retry.sh shardsmith run --config /etc/shardsmith/job.yaml --log-format json
  # Raise this to get a new cluster after the loss of the head. Every other failure is then retried too.
  backoffLimit: 0
  activeDeadlineSeconds: 86400
  shutdownAfterJobFinishes: true
  # This pod holds the job's log after the cluster has gone.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: &image shardsmith:0.2.0
          securityContext: &container-security
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 100Mi}}
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes a random token for each cluster.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        # Naming the accelerators keeps Ray from asking a cloud metadata service.
        num-gpus: "0"
        resources: '"{\"TPU\": 0}"'
        object-store-memory: "536870912"
        disable-usage-stats: "true"
      template:
        spec:
          securityContext: *pod-security
          containers:
            - name: ray
              image: *image
              securityContext: *container-security
              # AWS_* variables, HF_TOKEN, and any that the settings refer to.
              envFrom: &secrets
                - secretRef: {name: shardsmith-storage}
              resources:
                requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - {name: scratch, mountPath: /tmp}
                - {name: settings, mountPath: /etc/shardsmith, readOnly: true}
          volumes:
            - {name: scratch, emptyDir: {sizeLimit: 10Gi}}
            - {name: settings, configMap: {name: shardsmith-settings}}
    workerGroupSpecs:
      - groupName: workers
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams:
          num-cpus: "8"
          num-gpus: "0"
          resources: '"{\"TPU\": 0}"'
          object-store-memory: "536870912"
          disable-usage-stats: "true"
        template:
          spec:
            securityContext: *pod-security
            containers:
              - name: ray
                image: *image
                securityContext: *container-security
                envFrom: *secrets
                # 0.8 GB for each core, and the rest for Ray and for one document of the largest size.
                resources:
                  requests: {cpu: "8", memory: 12Gi, ephemeral-storage: 10Gi}
                  limits: {memory: 12Gi}
                # Shards are finished here before they are uploaded. Ray's logs are here too.
                volumeMounts:
                  - {name: scratch, mountPath: /tmp}
            volumes:
              - {name: scratch, emptyDir: {sizeLimit: 10Gi}}
