# The run that rayjob.yaml and nightly.yaml make. Any setting of docs/reference/options.md may go here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardsmith-settings
data:
  job.yaml: |
    inputs: s3://raw-text/web/
    output: s3://tokens/smollm2
    tokenizer: HuggingFaceTB/SmolLM2-135M
    # The cores of all worker pods. Without it, a run takes every core that the cluster has or gains.
    workers: 32
