"""Answer `[name, arguments, options]` on stdin with `shardsmith.NAME(...)`, under whichever tokenizers is first."""

import json
import sys

import msgspec

import shardsmith

for line in sys.stdin:
    name, arguments, options = json.loads(line)
    try:
        answer = getattr(shardsmith, name)(*arguments, **options)
    except shardsmith.ShardsmithError as error:
        answer = {"error": str(error)}
    print(msgspec.json.encode(answer).decode(), flush=True)
