"""Measure the speed and memory of `verify` and `repair`. Shards are local and in the page cache."""

import json
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.measuring import MATERIAL, ORACLE, OUTPUT, Command, measure, shardsmith
from benchmarks.harness.results import row, table

GPT2, EOS = MATERIAL / "gpt2", 50256
FORMATS = ["megatron", "datatrove", "olmo", "llmc", "parquet"]


def median_seconds(command: Command, rounds: int) -> tuple[float, int]:
    runs = [measure(command) for _ in range(rounds)]
    return statistics.median(run.seconds for run in runs), json.loads(runs[0].stdout)["tokens"]


def write_datatrove(folder: Path, ids: NDArray[np.uint16], ends: NDArray[np.intp]) -> Path:
    folder.mkdir()
    ids.tofile(folder / "all.ds")
    ends.astype("<u8").tofile(folder / "all.ds.index")
    return folder


def shortened(ids: NDArray[np.uint16], mean: int | None) -> tuple[NDArray[np.uint16], NDArray[np.intp]]:
    """Insert an EOS about every `mean` tokens. Return the ids and the end of each document."""
    if mean:
        at = np.cumsum(np.random.default_rng(0).integers(mean // 2, mean * 3 // 2, len(ids) // mean))
        at = at[at < len(ids)]
        ids = np.insert(ids, at[(ids[at] != EOS) & (ids[at - 1] != EOS)], EOS)
    return ids, np.flatnonzero(ids == EOS) + 1


def against_datatrove(work: Path, ids: NDArray[np.uint16], rounds: int) -> None:
    table("tokens per document", "verify, s", "M tokens/s", "check_dataset, s", "ratio", "repair, M tokens/s")
    for mean in None, 1000, 200, 25:
        data, ends = shortened(ids, mean)
        folder = write_datatrove(work / "clean", data, ends)
        ours = shardsmith("verify", folder, "-t", GPT2)
        theirs: Command = [ORACLE, "-m", "benchmarks.peers.datatrove_check", folder, GPT2 / "tokenizer.json"]
        times = [(measure(ours).seconds, measure(theirs).seconds) for _ in range(rounds)]
        own, peer = map(statistics.median, zip(*times, strict=True))
        shutil.rmtree(folder)
        # Every document needs its EOS.
        folder = write_datatrove(work / "broken", data[data != EOS], ends - np.arange(1, len(ends) + 1))
        repair = shardsmith("repair", folder, "-o", OUTPUT, "-t", GPT2, "--format", "megatron", "--no-windows")
        seconds, tokens = median_seconds(repair, rounds)
        shutil.rmtree(folder)
        cells = f"{own:.2f}", f"{len(data) / own / 1e6:.0f}", f"{peer:.2f}", f"{peer / own:.1f}x"
        row(f"{len(data) / len(ends):,.0f}", *cells, f"{tokens / seconds / 1e6:.0f}")


def our_outputs(work: Path, corpus: Path, rounds: int) -> None:
    table("M tokens/s", "verify", "verify --deep", "repair, to the same format")
    for tokenizer, name in [*((GPT2, name) for name in FORMATS), (MATERIAL / "llama3", "megatron")]:
        output = work / "ours"
        measure(shardsmith("run", corpus, "-o", output, "-t", tokenizer, "--format", name))
        repair = shardsmith("repair", output, "-o", OUTPUT, "-t", tokenizer, "--format", name)
        commands = {
            "verify": shardsmith("verify", output),
            "deep": shardsmith("verify", output, "--deep"),
            "repair": repair,
        }
        runs = [median_seconds(command, 1 if key == "deep" else rounds) for key, command in commands.items()]
        row(f"{name}, {tokenizer.name}", *(f"{tokens / seconds / 1e6:.0f}" for seconds, tokens in runs))
        shutil.rmtree(output)


def memory(work: Path, ids: NDArray[np.uint16]) -> None:
    table("one shard", "M tokens", "verify, peak MB", "repair, peak MB")
    for indexed in True, False:
        for copies in 1, 10:
            data, ends = shortened(ids[: np.flatnonzero(ids[: len(ids) // 2] == EOS)[-1] + 1], 200)
            folder = work / "one"
            folder.mkdir()
            with (folder / "all.ds").open("wb") as file:
                for _ in range(copies):
                    data.tofile(file)
            if indexed:
                np.concatenate([ends + copy * len(data) for copy in range(copies)]).tofile(folder / "all.ds.index")
            repair = shardsmith("repair", folder, "-o", OUTPUT, "-t", GPT2, "--format", "megatron")
            peaks = [
                measure(each, watch_memory=True).peak_bytes
                for each in (shardsmith("verify", folder, "-t", GPT2), repair)
            ]
            row(
                "with an index" if indexed else "flat",
                f"{copies * len(data) / 1e6:,.0f}",
                *(f"{peak / 1e6:.0f}" for peak in peaks),
            )
            shutil.rmtree(folder)


def main(corpus: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        measure(shardsmith("run", corpus, "-o", work / "source", "-t", GPT2, "--format", "datatrove"))
        ids = np.concatenate([np.fromfile(path, "<u2") for path in sorted(work.glob("source/shards/*.ds"))])
        against_datatrove(work, ids, rounds)
        our_outputs(work, corpus, rounds)
        memory(work, ids)
