"""Serve shardsmith's API from another process, so that a test can give it another version of `tokenizers`.

Each line of stdin is `[name, arguments, options]`. The answer is one line of JSON on stdout.
"""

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
