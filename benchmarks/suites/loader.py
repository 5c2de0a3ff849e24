"""Measure `Loader`: its speed beside other loaders, its first batch, and its bytes and speed from S3.

    python -m benchmarks.suites.loader CORPUS

`make bench-loader` installs the peers and runs this. SeaweedFS's `weed` must be on the PATH.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardsmith
from benchmarks.harness import corpora, huge_output
from benchmarks.harness.measuring import MATERIAL, ROOT, measure, take_turns
from benchmarks.harness.results import add_save_option, recording, row, table
from benchmarks.harness.s3_server import Proxy, seaweedfs
from tests.support.s3 import S3Server

PEERS = ROOT / ".cache/loaders/bin/python"
LLAMA3 = MATERIAL / "llama3"
SEQ_LEN, GLOBAL_BATCH, RANKS = 2048, 256, 8
SAMPLE_MEGABYTES = 115
LATENCY = 0.05

_FIRST_BATCH = """
import json, sys, time, shardsmith
Loader = shardsmith.Loader
started = time.perf_counter()
loader = Loader(sys.argv[1], 2048, rank=3, world_size=64, seq_len=2048)
loader[int(float(sys.argv[2]) * (len(loader) - 1))]
peak = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(json.dumps([time.perf_counter() - started, int(peak[0]) * 1024, len(loader)]))
"""
_EPOCHS = """
import json, sys, time, shardsmith
for line in sys.stdin:
    url, endpoint, world_size = json.loads(line)
    started = time.perf_counter()
    loader = shardsmith.Loader(url, 256, 0, world_size, seq_len=2048, storage_options={"endpoint_url": endpoint})
    for step in range(len(loader)):
        loader[step]
        if step == 0:
            first = time.perf_counter()
    print(json.dumps([len(loader), first - started, time.perf_counter() - first]), flush=True)
"""


class Outputs:
    """Tokenizes and packs the corpus, or a sample of it, when a table first asks for that."""

    def __init__(self, corpus: Path, work: Path) -> None:
        self._corpus, self._work = corpus, work
        self.tokens, self.packed = cache(self._tokenize), cache(self._pack)

    def _tokenize(self, name: str) -> Path:
        output = self._work / name
        if name == "corpus":
            shardsmith.run(self._corpus, output, LLAMA3, format="megatron", executor="local")
        elif name == "sample":
            rows = corpora.sample(corpora.load(self._corpus), SAMPLE_MEGABYTES)
            pq.write_table(rows, self._work / "sample.parquet", row_group_size=1000)
            shardsmith.run(self._work / "sample.parquet", output, LLAMA3, executor="local")
        else:
            # The first half of each document is not trained, as if it were a prompt.
            ids = pq.read_table(self.tokens("sample") / "shards")["input_ids"].combine_chunks()
            offsets, values = ids.offsets.to_numpy(), ids.flatten().to_numpy()
            is_prompt = np.arange(len(values)) < np.repeat((offsets[:-1] + offsets[1:]) // 2, np.diff(offsets))
            labels = pa.ListArray.from_arrays(offsets, np.where(is_prompt, -100, values))
            pq.write_table(pa.table({"input_ids": ids, "labels": labels}), self._work / "masked.parquet", 1000)
            shardsmith.repair(self._work / "masked.parquet", output, LLAMA3, format="olmo", executor="local")
        return output

    def _pack(self, name: str, format: str, seq_len: int | None) -> Path:
        output = self._work / f"{name}-{format}-{seq_len}"
        shardsmith.pack(self.tokens(name), output, format=format, seq_len=seq_len, executor="local")
        return output


def describe(format: str, seq_len: int | None) -> str:
    return f"{format}, {'packed rows' if seq_len else 'whole documents'}"


def start(stack: ExitStack, *command: str | Path) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return stack.enter_context(subprocess.Popen(command, text=True, cwd=ROOT, **pipes))


def ask(process: subprocess.Popen[str], question: object) -> Any:
    print(json.dumps(question), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def speed(outputs: Outputs, rounds: int) -> None:
    batch, olmo = GLOBAL_BATCH // RANKS, outputs.packed("sample", "olmo", SEQ_LEN)
    peers = ["OLMo-core", "Zephon", "Grain, ArrayRecord", "Grain, memory map", "litdata"]
    commands = {name: (PEERS, name, olmo) for name in peers}
    for format in "parquet", "olmo":
        commands[f"shardsmith, {format}"] = sys.executable, "shardsmith", outputs.packed("sample", format, SEQ_LEN)
    with ExitStack() as stack:
        processes, read = {}, {}
        for name, (python, *words) in commands.items():
            processes[name] = start(stack, python, "-m", "benchmarks.peers.loaders", *words, str(batch))
            read[name] = json.loads(processes[name].stdout.readline())
        if any(each != read["litdata"] for each in read.values()):
            sys.exit(f"The loaders did not give the same batches: {read}")
        seconds: dict[str, list[list[float]]] = {name: [] for name in commands}
        for name in take_turns(list(commands), rounds):
            seconds[name].append([ask(processes[name], with_labels) for with_labels in (False, True)])
    tokens = read["litdata"]["steps"] * batch * SEQ_LEN
    rates = {name: tokens / np.median(times, axis=0) for name, times in seconds.items()}
    fastest = np.max([rates[name] for name in peers], axis=0)
    heading = f"one core, {tokens / 1e6:.0f} M tokens"
    table(heading, "M tokens/s", "ratio to the fastest peer", "with labels and positions", "ratio to the fastest peer")
    for name, rate in rates.items():
        ratio = rate / fastest
        row(name, f"{rate[0] / 1e6:,.0f}", f"{ratio[0]:.2f}x", f"{rate[1] / 1e6:,.0f}", f"{ratio[1]:.2f}x")


def first_batch(outputs: Outputs, work: Path) -> None:
    table("15 trillion tokens", "steps", "first batch, s", "whole process, s", "peak MB")
    for format, seq_len in ("parquet", SEQ_LEN), ("parquet", None), ("megatron", None):
        huge = work / f"huge-{format}-{seq_len}"
        huge_output.simulate(outputs.packed("sample", format, seq_len), huge, 15e12)
        runs = [measure([sys.executable, "-c", _FIRST_BATCH, huge, str(share)]) for share in (0, 0.6180339, 1)]
        seconds, peak, steps = map(max, zip(*(json.loads(run.stdout) for run in runs), strict=True))
        process = max(run.seconds for run in runs)
        row(describe(format, seq_len), f"{steps:,}", f"{seconds:.2f}", f"{process:.2f}", f"{peak / 1e6:.0f}")


@cache
def shared_bucket(server: S3Server) -> str:
    # SeaweedFS takes seconds to make room for each new bucket.
    return server.bucket()


def upload(server: S3Server, output: Path) -> str:
    url = f"s3://{shared_bucket(server)}/{output.name}"
    server.fs.put(f"{output}/", f"{url}/", recursive=True)
    return url


def bytes_fetched(outputs: Outputs, server: S3Server) -> None:
    table(f"{RANKS} ranks, one epoch", "loss mask", "shards, MB", "fetched, MB", "ratio", "requests for a rank's step")
    cases = [(name, format, SEQ_LEN) for name in ("sample", "masked") for format in ("parquet", "olmo")]
    for name, format, seq_len in *cases, ("sample", "parquet", None), ("sample", "megatron", None):
        output = outputs.packed(name, format, seq_len)
        url, size = upload(server, output), sum(path.stat().st_size for path in output.glob("shards/*"))
        with Proxy(server) as proxy:
            options = {"seq_len": SEQ_LEN, "storage_options": {"endpoint_url": proxy.url}}
            loaders = (shardsmith.Loader(url, GLOBAL_BATCH, rank, RANKS, **options) for rank in range(RANKS))
            batches = sum(1 for loader in loaders for _ in loader)
        fetched = sum(proxy.body_sizes)
        figures = f"{size / 1e6:.0f}", f"{fetched / 1e6:.0f}", f"{fetched / size:.2f}x"
        mask = "half of each document" if name == "masked" else "none"
        row(describe(format, seq_len), mask, *figures, f"{len(proxy.requests) / batches:.1f}")


def latency(outputs: Outputs, server: S3Server, rounds: int) -> None:
    table(
        "rank 0, one epoch",
        "ranks",
        "M tokens/s",
        "with 50 ms",
        "ratio",
        "first batch, s",
        "with 50 ms",
        "ratio with it",
    )
    with ExitStack() as stack:
        proxies = {
            "fast": stack.enter_context(Proxy(server)),
            "slow": stack.enter_context(Proxy(server, delay=LATENCY)),
        }
        reader = start(stack, sys.executable, "-c", _EPOCHS)
        for format, seq_len in ("parquet", SEQ_LEN), ("megatron", None):
            url = upload(server, outputs.packed("corpus", format, seq_len))
            # This untimed epoch imports the S3 client and opens its connections.
            ask(reader, [url, proxies["fast"].url, RANKS])
            for ranks in RANKS, 1:
                runs: dict[str, list[list[float]]] = {name: [] for name in proxies}
                for name in take_turns(list(proxies), rounds):
                    runs[name].append(ask(reader, [url, proxies[name].url, ranks]))
                (steps, *fast), (_, *slow) = (np.median(runs[name], axis=0) for name in proxies)
                tokens = (steps - 1) * GLOBAL_BATCH // ranks * SEQ_LEN
                speeds = (f"{tokens / rest / 1e6:.0f}" for _, rest in (fast, slow))
                firsts = f"{fast[0]:.2f}", f"{slow[0]:.2f}"
                ratios = f"{fast[1] / slow[1]:.0%}", f"{sum(fast) / sum(slow):.0%}"
                row(describe(format, seq_len), str(ranks), *speeds, ratios[0], *firsts, ratios[1])


def main() -> None:
    names = ["speed", "first-batch", "bytes", "latency"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "--rounds", type=int, default=1, help="of the epochs from S3; the local ones get four times as many"
    )
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the tables to print")
    add_save_option(parser)
    options = parser.parse_args()
    # The server starts first, because it takes no large file in its first 20 seconds or so.
    with tempfile.TemporaryDirectory() as folder, seaweedfs() as server, recording("loader", options.save):
        outputs = Outputs(options.corpus, Path(folder))
        if "speed" in options.only:
            speed(outputs, 4 * options.rounds)
        if "first-batch" in options.only:
            first_batch(outputs, Path(folder))
        if "bytes" in options.only:
            bytes_fetched(outputs, server)
        if "latency" in options.only:
            latency(outputs, server, options.rounds)


if __name__ == "__main__":
    main()
