#!/usr/bin/env bash
# Builds the image, starts the stack of compose.yaml, and tokenizes and verifies a sample on it.
set -euo pipefail
cd "$(dirname "$0")"

# Compose reads this file. It is kept, because the running services hold its secrets.
if [[ ! -e .env ]]; then
    umask 077
    for name in RAY_AUTH_TOKEN S3_ACCESS_KEY S3_SECRET_KEY; do
        echo "SHARDSMITH_$name=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')"
    done >.env
fi
docker compose build head
exec docker compose run --rm demo
