"""Measure `pack`: its padding, its speed beside TRL and datatrove, and its memory.

The corpus holds one folder for each kind of text. Shards are local and in the page cache.
"""

import bisect
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.measuring import MATERIAL, ORACLE, OUTPUT, Command, measure, shardsmith
from benchmarks.harness.results import row, table
from benchmarks.suites.verify_and_repair import shortened, write_datatrove

GPT2, EOS = MATERIAL / "gpt2", 50256
SAMPLE_TOKENS = 100_000_000
# Both peers take a Python step for each document, so the ratio depends on how long documents are.
SHORT_DOCUMENTS = 200, 25


def offline_rows(lengths: list[int], capacity: int) -> int:
    """Count the rows that textbook best-fit-decreasing needs when it sees every document at once."""
    rows, rooms = sum(length // capacity for length in lengths), []
    for rest in sorted(filter(None, (length % capacity for length in lengths)), reverse=True):
        at = bisect.bisect_left(rooms, rest)
        rows += at == len(rooms)
        bisect.insort(rooms, (rooms.pop(at) if at < len(rooms) else capacity) - rest)
    return rows


def lengths_in(output: Path) -> list[int]:
    indexes = sorted(output.glob("shards/*.ds.index"))
    return np.concatenate([np.diff(np.fromfile(index, "<i8"), prepend=0) for index in indexes]).tolist()


def padding(outputs: dict[str, Path]) -> None:
    table("corpus", "row", "padding, %", "offline best fit, %", "points more", "smallest and largest shard, M tokens")
    for name, output in outputs.items():
        lengths = lengths_in(output)
        for length in 2048, 8192:
            sizes: list[int] = []

            def look(packed: Path, sizes: list[int] = sizes) -> None:
                sizes += [shard["tokens"] for shard in json.loads((packed / "manifest.json").read_text())["shards"]]

            command = shardsmith("pack", output, "-o", OUTPUT, "--format", "parquet", "--seq-len", str(length))
            own = 100 * json.loads(measure(command, inspect=look).stdout)["padding_share"]
            best = 100 - 100 * sum(lengths) / (offline_rows(lengths, length) * length)
            spread = f"{min(sizes) / 1e6:.2f}, {max(sizes) / 1e6:.2f}"
            row(name, f"{length:,}", f"{own:.2f}", f"{best:.2f}", f"{own - best:.2f}", spread)


def race(commands: list[Command], rounds: int) -> list[dict[str, float]]:
    """Return the medians of the numbers that each command printed. `process` is added, for its wall time."""
    runs = [list(map(measure, commands)) for _ in range(rounds)]
    sides = []
    for side in zip(*runs, strict=True):
        said = [json.loads(run.stdout) | {"process": run.seconds} for run in side]
        numbers = [key for key, value in said[0].items() if isinstance(value, int | float)]
        sides.append({key: statistics.median(each[key] for each in said) for key in numbers})
    return sides


def against_trl(cases: dict[str, Path], rounds: int) -> None:
    peer = ["TRL, s", "ratio", "ratio without its imports", "ratio to shuffle and pack_dataset alone"]
    table("Parquet to rows of 2,048", "tokens per document", "pack, s", "M tokens/s", *peer, "padding, %", "TRL's, %")
    for name, output in cases.items():
        theirs: Command = [ORACLE, "-m", "benchmarks.peers.trl_pack", output / "shards", OUTPUT, "2048"]
        kinds = "parquet", "olmo"
        ours = [shardsmith("pack", output, "-o", OUTPUT, "--seq-len", "2048", "--format", kind) for kind in kinds]
        trl, *owns = race([theirs, *ours], rounds)
        for kind, own in zip(kinds, owns, strict=True):
            ratios = (f"{trl[part] / own['process']:.1f}x" for part in ("process", "work", "call"))
            shares = 100 * own["padding_share"], 100 - 100 * own["tokens"] / (trl["rows"] * 2048)
            row(
                f"{name}, as {kind}", *speed(own), f"{trl['process']:.1f}", *ratios, *(f"{each:.2f}" for each in shares)
            )


def against_datatrove(cases: dict[str, Path], rounds: int) -> None:
    table("shuffle", "tokens per document", "pack, s", "M tokens/s", "merger, s", "ratio", "ratio without its imports")
    for name, output in cases.items():
        theirs: Command = [ORACLE, "-m", "benchmarks.peers.datatrove_shuffle", output / "shards", OUTPUT]
        own, peer = race([shardsmith("pack", output, "-o", OUTPUT), theirs], rounds)
        ratios = (f"{peer[part] / own['process']:.1f}x" for part in ("process", "work"))
        row(name, *speed(own), f"{peer['process']:.1f}", *ratios)


def speed(own: dict[str, float]) -> tuple[str, str, str]:
    return f"{own['tokens'] / own['kept']:,.0f}", f"{own['process']:.2f}", f"{own['tokens'] / own['process'] / 1e6:.0f}"


def memory(work: Path, sample: Path) -> None:
    table("M tokens", "shuffle, peak MB", "pack to Parquet, peak MB")
    copies = [shutil.copytree(sample, work / f"copy-{number}", copy_function=os.link) for number in range(10)]
    for inputs in copies[:1], copies:
        command = shardsmith("pack", *inputs, "-o", OUTPUT, "--val-fraction", "0.01", "--executor", "local")
        command += ["--allow-duplicates"]
        runs = [measure(command + more, watch_memory=True) for more in ([], ["--format=parquet", "--seq-len=2048"])]
        row(f"{json.loads(runs[0].stdout)['tokens'] / 1e6:,.0f}", *(f"{run.peak_bytes / 1e6:.0f}" for run in runs))


def main(corpus: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)

        def made(command: str, source: Path, name: str, kind: str) -> Path:
            output = work / f"{name}-{kind}"
            measure(shardsmith(command, source, "-o", output, "-t", GPT2, "--format", kind))
            return output

        kinds = {
            path.name: made("run", path, path.name, "datatrove") for path in sorted(corpus.iterdir()) if path.is_dir()
        }
        padding(kinds)
        cases = {kind: {"the corpus": made("run", corpus, "whole", kind)} for kind in ("parquet", "datatrove")}
        # Shuffled, so that its start holds every kind of text.
        measure(shardsmith("pack", *kinds.values(), "-o", work / "mixed"))
        ids = np.concatenate([np.fromfile(path, "<u2") for path in sorted(work.glob("mixed/shards/*.ds"))])
        ids = ids[: np.flatnonzero(ids[:SAMPLE_TOKENS] == EOS)[-1] + 1]
        samples = []
        for mean in SHORT_DOCUMENTS:
            short = write_datatrove(work / f"short-{mean}", *shortened(ids, mean))
            for kind, outputs in cases.items():
                outputs[f"{len(ids) / 1e6:.0f} M of its tokens, cut to {mean}"] = made("repair", short, str(mean), kind)
            samples.append(work / f"{mean}-datatrove")
        against_trl(cases["parquet"], rounds)
        against_datatrove(cases["datatrove"], rounds)
        memory(work, samples[0])
