"""Peer: TRL's best fit on every core, after the shuffle that SFTTrainer does.

python -m benchmarks.peers.trl_pack SHARDS OUTPUT N

Its rows stay in the Arrow files of `datasets`, from which it trains. `bfd_split` is `bfd` without truncation.
"""

import json
import os
import sys
import time
from pathlib import Path

import datasets
from trl import pack_dataset

if __name__ == "__main__":
    shards, output, length = sys.argv[1:]
    cores = len(os.sched_getaffinity(0))
    datasets.disable_progress_bars()
    started = time.perf_counter()
    files = sorted(map(str, Path(shards).glob("*.parquet")))
    documents = datasets.Dataset.from_parquet(files, columns=["input_ids"], cache_dir=output, num_proc=cores)
    loaded = time.perf_counter()
    rows = pack_dataset(documents.shuffle(seed=0), int(length), "bfd_split", {"num_proc": cores})
    ended = time.perf_counter()
    print(json.dumps({"rows": len(rows), "work": ended - started, "call": ended - loaded}))
