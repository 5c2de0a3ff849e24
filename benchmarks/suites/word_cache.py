"""Measure where the word cache wins and where it could lose, beside a version of shardsmith that has none.

python -m benchmarks.suites.word_cache CORPUS OTHER/.venv/bin/python [--rounds 3] [--only texts gil ...]

The corpus must have the folders `prose` and `multi`.
"""

import argparse
import base64
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import MATERIAL, OUTPUT, ROOT, Command, Measured, measure, take_turns
from benchmarks.harness.results import add_save_option, recording, row, table

LLAMA3 = MATERIAL / "llama3"
PY_SPY = ROOT / ".cache/gigatoken/bin/py-spy"
_FILES, _ROWS = 4, 4000


def run_command(python: str, source: Path, tokenizer: str | Path = LLAMA3, *flags: str) -> Command:
    return [python, "-m", "shardsmith", "run", source, "-o", OUTPUT, "-t", tokenizer, *flags]


def write_files(folder: Path, texts: list[str]) -> Path:
    folder.mkdir()
    for number in range(_FILES):
        rows = pa.table({"text": texts[number::_FILES]})
        pq.write_table(rows, folder / f"{number}.parquet", compression="zstd", row_group_size=1000)
    return folder


def write_base64(folder: Path) -> Path:
    seeded = np.random.default_rng(0)
    return write_files(folder, [base64.b64encode(seeded.bytes(4500)).decode() for _ in range(_FILES * _ROWS)])


def write_cjk(folder: Path, corpus: Path) -> Path:
    """Join random runs of three characters from the corpus's Chinese and Japanese, so that no sentence repeats."""
    text = "".join(corpora.load(corpus / "multi")["text"].to_pylist())
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    points = points[((points > 0x3000) & (points < 0xA000)) | ((points > 0xFF00) & (points < 0xFF20))]
    starts = np.random.default_rng(0).integers(len(points) - 3, size=(_FILES * _ROWS, 666, 1))
    return write_files(folder, [points[each + np.arange(3)].tobytes().decode("utf-32-le") for each in starts])


def write_lines(folder: Path, corpus: Path) -> Path:
    lines = pc.list_flatten(pc.split_pattern(corpora.load(corpus / "prose")["text"], "\n"))
    return write_files(folder, lines.filter(pc.greater(pc.utf8_length(lines), 20)).to_pylist())


def megabytes_of(source: Path) -> float:
    return sum(corpora.text_megabytes(pq.read_table(path, columns=["text"])) for path in corpora.files(source))


def median_seconds(runs: list[Measured]) -> float:
    return statistics.median(run.seconds for run in runs)


def texts(corpus: Path, other: str, rounds: int, scratch: Path) -> None:
    jobs = {
        "prose": (corpus / "prose", LLAMA3),
        "multilingual": (corpus / "multi", LLAMA3),
        "CJK that never repeats": (write_cjk(scratch / "cjk", corpus), LLAMA3),
        "random bytes as base64": (write_base64(scratch / "base64"), LLAMA3),
        "prose, a row for each line": (write_lines(scratch / "lines", corpus), LLAMA3),
        "the corpus with Mistral": (corpus, MATERIAL / "mistral"),
    }
    table("text, to Megatron", "MB", "other, s", "CPU s", "this checkout, s", "CPU s", "speed-up", "peak MB")
    for name, (source, tokenizer) in jobs.items():
        runs: dict[str, list[Measured]] = {other: [], sys.executable: []}
        for python in take_turns(list(runs), rounds):
            command = run_command(python, source, tokenizer, "--format", "megatron")
            runs[python].append(measure(command, watch_memory=True))
        before, after = map(median_seconds, runs.values())
        cpu_before, cpu_after = (statistics.median(run.cpu_seconds for run in each) for each in runs.values())
        times = (f"{seconds:.2f}" for seconds in (before, cpu_before, after, cpu_after))
        peak = max(run.peak_bytes for run in runs[sys.executable])
        row(name, f"{megabytes_of(source):.0f}", *times, f"{before / after:.2f}x", f"{peak / 1e6:.0f}")


def beside_transformers(corpus: Path, other: str, rounds: int, scratch: Path) -> None:
    """The other version needs minutes for the corpus, and its speed is steady, so it gets every fourth file."""
    older, part = scratch / "older", scratch / "part"
    older.mkdir()
    for path in ROOT.glob(".venv-oracle/lib/python*/site-packages/tokenizers*"):
        (older / path.name).symlink_to(path)
    part.mkdir()
    for number, path in enumerate(corpora.files(corpus)[1::4]):
        (part / f"{number}.parquet").write_bytes(path.read_bytes())

    def speed(python: str, source: Path, count: int) -> float:
        command = ["env", f"PYTHONPATH={older}", *run_command(python, source, LLAMA3, "--format", "megatron")]
        return megabytes_of(source) / median_seconds([measure(command) for _ in range(count)])

    before, after = speed(other, part, 1), speed(sys.executable, corpus, rounds)
    table("tokenizers 0.23", "other, MB/s", "this checkout, MB/s", "speed-up", "target")
    row("Llama 3, to Megatron", f"{before:.1f}", f"{after:.1f}", f"{after / before:.1f}x", "8x")


def o200k(corpus: Path, other: str, rounds: int, scratch: Path) -> None:
    one_core: Command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    ours = one_core + run_command(sys.executable, corpus, "tiktoken:o200k_base")
    script = [*one_core, sys.executable, "-m", "benchmarks.peers.tiktoken_encode", corpus, OUTPUT, "o200k_base"]
    before, after = measure(script).seconds, median_seconds([measure(ours) for _ in range(rounds)])
    table("one core, to Parquet", "tiktoken script, s", "shardsmith, s", "speed-up", "target")
    row("o200k_base", f"{before:.1f}", f"{after:.1f}", f"{before / after:.1f}x", "4x")


def gil(corpus: Path, other: str, rounds: int, scratch: Path) -> None:
    def count_worker_samples(python: str, which: str) -> int:
        stacks = scratch / "stacks.txt"
        options = ["--full-filenames", "--rate", "250", "--format", "raw", "-o", stacks]
        command = run_command(python, corpus, LLAMA3, "--format", "megatron", "--workers", "1")
        # py-spy exits with 1 if the process ends during a sample.
        measure([PY_SPY, "record", which, *options, "--", *command], codes=(0, 1))
        lines = stacks.read_text().splitlines()
        # A worker's stack starts in `threading`, and goes through the executors' package.
        working = [line for line in lines if "threading.py" in line.partition(";")[0] and "shardsmith/execut" in line]
        return sum(int(line.rpartition(" ")[2]) for line in working)

    table("one worker, Llama 3, to Megatron", "share of the worker's time that holds the GIL", "target")
    for name, python in ("other", other), ("this checkout", sys.executable):
        share = count_worker_samples(python, "--gil") / count_worker_samples(python, "--idle")
        row(name, f"{share:.1%}", "under 5%")


def first_runs(corpus: Path, other: str, rounds: int, scratch: Path) -> None:
    small = scratch / "small.parquet"
    pq.write_table(corpora.sample(corpora.load(corpus), 1, longest=50_000), small, compression="zstd")
    jobs = {
        "1 MB, GPT-2": (small, MATERIAL / "gpt2", "under 1.5 s"),
        "1 MB, Llama 3": (small, LLAMA3, "under 1.5 s"),
        "the corpus, Llama 3": (corpus, LLAMA3, ""),
    }
    table("with no compiled code yet, to Megatron", "other, s", "this checkout, s", "target")
    for name, (source, tokenizer, target) in jobs.items():
        runs: dict[str, list[Measured]] = {other: [], sys.executable: []}
        for _ in range(rounds):
            for python in runs:
                command = run_command(python, source, tokenizer, "--format", "megatron")
                runs[python].append(measure(["env", f"SHARDSMITH_CACHE_DIR={tempfile.mkdtemp(dir=scratch)}", *command]))
        row(name, *(f"{median_seconds(each):.2f}" for each in runs.values()), target)


def memory(corpus: Path, other: str, rounds: int, scratch: Path) -> None:
    random_text = write_base64(scratch / "base64")
    jobs = {
        "the corpus, one thread": run_command(sys.executable, corpus, LLAMA3, "--workers", "1"),
        "the corpus, the largest Ray process": run_command(sys.executable, corpus, LLAMA3, "--executor", "ray"),
        "base64 with the cache forced on, one thread": [
            *("env", "SHARDSMITH_WORD_CACHE=always"),
            *run_command(sys.executable, random_text, LLAMA3, "--workers", "1"),
        ],
    }
    table("Llama 3, to Parquet", "peak MB", "target")
    for name, command in jobs.items():
        row(name, f"{measure(command, watch_memory=True).peak_bytes / 1e6:.0f}", "under 1,200")


SECTIONS = {section.__name__: section for section in (texts, beside_transformers, o200k, gil, first_runs, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("other", help="the Python of the other version's environment")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    add_save_option(parser)
    given = parser.parse_args()
    with recording("word_cache", given.save):
        for name in given.only:
            with tempfile.TemporaryDirectory() as scratch:
                SECTIONS[name](given.corpus.resolve(), given.other, given.rounds, Path(scratch))


if __name__ == "__main__":
    main()
