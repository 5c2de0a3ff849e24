"""Inside one warm Ray session, time `run` on files, `run` on a dataset, and `tokenize`.

python -m benchmarks.suites.ray_dataset CORPUS TOKENIZER

It prints the median seconds of each as JSON. `operations.py` calls it.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import shardsmith
from benchmarks.harness.measuring import CORES
from shardsmith.executors.ray.session import loopback_only

_ROUNDS = 3


def main(corpus: str, tokenizer: str) -> None:
    with loopback_only() as safe, tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        import ray.data

        ray.init(address="local", num_cpus=CORES, object_store_memory=3 << 30, _temp_dir=folder, **safe)
        ways: dict[str, Callable[[str], object]] = {
            "`run` on the files": lambda output: shardsmith.run(corpus, output, tokenizer),
            "`run` on a dataset": lambda output: shardsmith.run(ray.data.read_parquet(corpus), output, tokenizer),
            "`tokenize`": lambda _: shardsmith.tokenize(ray.data.read_parquet(corpus), tokenizer),
            "`read_parquet` and `materialize` alone": lambda _: ray.data.read_parquet(corpus).materialize(),
        }
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for name in [*ways] * _ROUNDS:
            with tempfile.TemporaryDirectory() as output:
                started = time.perf_counter()
                ways[name](output)
                seconds[name].append(time.perf_counter() - started)
        ray.shutdown()
    print(json.dumps({name: statistics.median(times) for name, times in seconds.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
