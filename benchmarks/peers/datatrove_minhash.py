"""Peer: datatrove's four stages of MinHash deduplication, with its default settings and one worker for each core.

Words are split at white space. That is faster than datatrove's default, spaCy, and needs no download.

python -m benchmarks.peers.datatrove_minhash CORPUS OUTPUT
"""

import json
import os
import sys
from pathlib import Path

import xxhash
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import ParquetReader
from datatrove.utils.word_tokenizers import WhitespaceTokenizer


class SplitWords(WhitespaceTokenizer):
    def word_tokenize(self, text: str) -> list[str]:
        return text.split()


def hash_ngram(ngram: str) -> int:
    return xxhash.xxh64_intdigest(ngram.encode())


if __name__ == "__main__":
    corpus, output = sys.argv[1:]
    cores, config = len(os.sched_getaffinity(0)), minhash.MinhashConfig()
    signatures, buckets, removals = (f"{output}/{name}" for name in ("signatures", "buckets", "removals"))
    signer = minhash.MinhashDedupSignature(signatures, config, SplitWords())
    # datatrove gives xxhash a string, which xxhash 4 no longer encodes itself.
    signer._hash_func = hash_ngram
    stages = [
        ([ParquetReader(corpus), signer], cores),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removals, config)], 1),
        # The kept documents are not written, since the other contenders only make a list too.
        ([ParquetReader(corpus), minhash.MinhashDedupFilter(removals)], cores),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{output}/logs/{number}"
        LocalPipelineExecutor(steps, tasks, min(tasks, cores), logs, start_method="fork").run()
    print(json.dumps({"dropped": sum(path.stat().st_size // 4 for path in Path(removals).glob("*.remove"))}))
