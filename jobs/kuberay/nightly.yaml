# A run every night. Needs settings.yaml and the Secrets shardsmith-storage and shardsmith-ray.
# KubeRay's own RayCronJob can neither forbid overlap nor retry by exit code. So a CronJob submits to a standing head,
# whose workers exist only while there is work.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: shardsmith-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 82800
      backoffLimit: 6
      # A new pod waits until the old one has stopped its job.
      podReplacementPolicy: Failed
      podFailurePolicy:
        rules:
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          # The data, the settings, a bug in shardsmith, no shardsmith on the head, or `ray job stop`.
          - action: FailJob
            onExitCodes: {containerName: submit, operator: In, values: [1, 2, 4, 127, 143]}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: submit
              image: shardsmith:0.2.0
              # With --name, a pod that replaces a lost one follows that one's job.
              command: [python, /opt/shardsmith/jobs/submit.py, --name, nightly]
              args: [run, --config, /etc/shardsmith/job.yaml, --log-format, json]
              env:
                - {name: RAY_API_SERVER_ADDRESS, value: "http://shardsmith-nightly-head-svc:8265"}
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: shardsmith-ray, key: auth_token}}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: 250m, memory: 256Mi}
                limits: {memory: 1Gi}
              volumeMounts:
                - {name: scratch, mountPath: /tmp}
                - {name: settings, mountPath: /etc/shardsmith, readOnly: true}
          volumes:
            - {name: scratch, emptyDir: {sizeLimit: 100Mi}}
            - {name: settings, configMap: {name: shardsmith-settings}}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shardsmith-nightly
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: shardsmith-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      # Naming the accelerators keeps Ray from asking a cloud metadata service. The autoscaler then logs
      # an error about TPU node selectors, which does no harm.
      num-gpus: "0"
      resources: '"{\"TPU\": 0}"'
      object-store-memory: "536870912"
      disable-usage-stats: "true"
    template:
      spec:
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: &image shardsmith:0.2.0
            securityContext: &container-security
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            # AWS_* variables, HF_TOKEN, and any that the settings refer to.
            envFrom: &secrets
              - secretRef: {name: shardsmith-storage}
            resources:
              requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi}
              limits: {memory: 8Gi}
            volumeMounts:
              - {name: scratch, mountPath: /tmp}
        volumes:
          - {name: scratch, emptyDir: {sizeLimit: 10Gi}}
  workerGroupSpecs:
    - groupName: workers
      replicas: 0
      minReplicas: 0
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
