# From the repository's root:  docker build -f docker/Dockerfile -t shardsmith:0.2.0 .
ARG BASE=python:3.11.16-slim-bookworm

FROM ${BASE} AS build
# As a variable, the constraints also pin the build backend.
ENV PIP_CONSTRAINT=/src/requirements/constraints.txt PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY requirements/constraints.txt requirements/
# The Jobs API and KubeRay's health probes need ray[default]. It comes first, as a layer that outlasts edits.
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --only-binary=:all: "ray[data,default]"
COPY pyproject.toml README.md ./
COPY pipeline/ pipeline/
RUN /opt/venv/bin/pip install . && /opt/venv/bin/pip check

FROM ${BASE}
# A Ray head asks cloud metadata services, even with usage statistics off, unless its HOME holds this file.
RUN useradd --uid 1000 --user-group --create-home shardsmith \
    && echo '{}' > /home/shardsmith/ray_bootstrap_config.yaml
COPY --from=build /opt/venv/ /opt/venv/
COPY jobs/ /opt/shardsmith/jobs/
COPY examples/ /opt/shardsmith/examples/
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/shardsmith \
    HF_HOME=/tmp/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1 \
    RAY_DATA_USAGE_DISABLED=1 \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# By number, so that Kubernetes can tell that it is not root.
USER 1000:1000
WORKDIR /home/shardsmith
CMD ["shardsmith", "--help"]
