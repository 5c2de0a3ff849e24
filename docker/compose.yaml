# A Ray head, a worker and an S3 store on one machine. `docker/demo.sh` makes the secrets, and runs a job here.
name: shardsmith

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${SHARDSMITH_S3_ACCESS_KEY:?run docker/demo.sh, which writes docker/.env}
  AWS_SECRET_ACCESS_KEY: ${SHARDSMITH_S3_SECRET_KEY:?run docker/demo.sh, which writes docker/.env}

x-environment: &environment
  <<: *keys
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${SHARDSMITH_RAY_AUTH_TOKEN:?run docker/demo.sh, which writes docker/.env}

x-shardsmith: &shardsmith
  image: shardsmith:0.2.0
  # The image is built here. One of this name in a registry is a stranger's.
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 1gb
  environment: *environment

services:
  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    # Only S3 checks keys, so the other servers stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.volumeSizeLimitMB=256
      - -volume.max=100
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["objects:/data"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      start_period: 2m

  head:
    <<: *shardsmith
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command:
      - ray
      - start
      - --head
      - --block
      - --port=6379
      - --dashboard-host=0.0.0.0
      - --num-cpus=0
      - --num-gpus=0
      - '--resources={"TPU": 0}'
      - --object-store-memory=536870912
      - --disable-usage-stats
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8265/api/gcs_healthz')"]
      interval: 5s
      start_period: 2m

  worker:
    <<: *shardsmith
    command:
      - ray
      - start
      - --block
      - --address=head:6379
      - --num-cpus=${SHARDSMITH_WORKER_CPUS:-2}
      - --num-gpus=0
      - '--resources={"TPU": 0}'
      - --object-store-memory=536870912
      - --disable-usage-stats
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:52365/api/healthz')"]
      interval: 5s
      start_period: 2m

  demo:
    <<: *shardsmith
    profiles: [demo]
    working_dir: /opt/shardsmith
    environment:
      <<: *environment
      RAY_API_SERVER_ADDRESS: http://head:8265
      TOKENIZER: ${SHARDSMITH_TOKENIZER:-HuggingFaceTB/SmolLM2-135M}
    command:
      - bash
      - -ec
      - |
        python examples/make_sample.py /tmp/sample
        python - <<'PYTHON'
        import s3fs
        store = s3fs.S3FileSystem()
        store.makedirs("demo", exist_ok=True)
        store.put("/tmp/sample/", "demo/text/", recursive=True)
        PYTHON
        python jobs/submit.py run s3://demo/text -o s3://demo/tokens -t "$$TOKENIZER"
        python jobs/submit.py verify s3://demo/tokens --deep
    depends_on:
      seaweedfs: {condition: service_healthy}
      worker: {condition: service_healthy}

volumes:
  objects:
