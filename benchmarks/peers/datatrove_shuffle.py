"""Peer: datatrove's shuffling merger, which runs in one task.

python -m benchmarks.peers.datatrove_shuffle SHARDS OUTPUT
"""

import json
import sys
import time

from datatrove.pipeline.tokens.merger import DocumentTokenizerMerger

if __name__ == "__main__":
    shards, output = sys.argv[1:]
    started = time.perf_counter()
    DocumentTokenizerMerger(shards, output, "merged", max_tokens_per_file=1 << 24, seed=0, progress=False).run()
    print(json.dumps({"work": time.perf_counter() - started}))
