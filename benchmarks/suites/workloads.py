"""Time every command on many shapes of input, beside a baseline of bare libraries that checks nothing.

make wide CORPUS=DIR

The corpus is a folder of Parquet files with the columns `id` and `text`. S3 needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import itertools
import json
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.harness.measuring import CORES, MATERIAL, ROOT, Command, Measured, measure, shardsmith
from benchmarks.harness.results import add_save_option, recording, row, table
from benchmarks.harness.s3_server import seaweedfs
from benchmarks.harness.workload_inputs import Shapes
from benchmarks.suites import migration

LIMIT = 3
"""A command that takes more than this many times as long as its baseline is marked."""
BUCKET = "bench"
_VERIFY_SAMPLE = 1 << 19, 1 << 12

_CALL = "import json, sys, shardsmith; getattr(shardsmith, sys.argv[1])(sys.argv[2], **json.loads(sys.argv[3]))"
_SUFFIXES = {"parquet": "parquet", "megatron": "bin", "datatrove": "ds", "olmo": "npy", "llmc": "bin"}


@dataclass(frozen=True)
class Data:
    """An input, and how `run` is to tokenize it."""

    title: str
    shape: str = "usual"
    tokenizer: str = "gpt2"
    format: str = "parquet"
    on_s3: bool = False
    converted: bool = True
    """Whether a tiktoken encoding may run on `tokenizers`."""


@dataclass(frozen=True)
class Case:
    """One row of the table: a command with its input and options."""

    command: str
    data: Data
    steps: tuple[str, ...] | None = None
    """The baseline's steps after reading. This is None if the command's work does not grow with its input."""
    options: dict[str, Any] = field(default_factory=dict)
    edit: str | None = None
    """How the tokenizer changes, for `migrate`."""

    @property
    def title(self) -> str:
        return " ".join([self.command, *_flags(self.options)]) + (f" ({self.edit})" if self.edit else "")


USUAL = Data("200 MB of Parquet")
SHORT = Data("50-byte rows, 50 MB", "short")
LONG = Data("20 MB documents", "long")
TINY = Data("2,000 tiny files, 6 MB", "tiny-files")
HALF = Data("half the rows rejected", "rejected")
GZIP = Data("gzipped JSON Lines", "gzip")
ID_LINES = Data("JSON Lines of ids, 50 MB of text", "id-lines")
SHAPES = [
    Data("CJK, 100 MB, Llama 3", "cjk", "llama3"),
    Data("one row group of 2 GB", "one-group"),
    Data("Arrow", "arrow"),
    Data("JSON Lines", "lines"),
    GZIP,
    Data("gzipped JSON Lines, one file", "one-gzip"),
    Data("JSON Lines of 50-byte rows, 50 MB", "short-lines"),
    Data("JSON Lines of 20 MB documents", "long-lines"),
]
LABELLED = [Data("Parquet with metadata", "labelled"), Data("JSON Lines with metadata", "labelled-lines")]
SELECTIONS: list[dict[str, Any]] = [
    {"where": "score > 2.5"},
    {"keep_columns": ["url", "language", "score"]},
    {"text_template": r"{url}\n\n{text}"},
]
FILE_KINDS = [
    Data("kind: JSON arrays", "json-array"),
    Data("kind: CSV", "csv"),
    Data("kind: TSV", "tsv"),
    Data("kind: JSON Lines in xz, 100 MB", "xz"),
    Data("kind: JSON Lines in bzip2, 100 MB", "bzip2"),
    Data("kind: JSON Lines in zstd with a long window", "long-zstd"),
    Data("kind: a text file for each document", "texts"),
    Data("kind: gzipped tar of JSON Lines", "tar-of-lines"),
    Data("kind: tar of text files", "tar-of-texts"),
    Data("kind: Delta table", "delta"),
]
BACKENDS = [
    Data("Llama 3", tokenizer="llama3"),
    Data("Mistral, 50 MB", "less", "mistral"),
    Data("T5, 50 MB", "less", "t5"),
    Data("BERT, 50 MB", "less", "bert"),
    Data("o200k_base, 50 MB", "less", "tiktoken:o200k_base"),
    Data("o200k_base on tiktoken itself, 50 MB", "less", "tiktoken:o200k_base", converted=False),
    Data("SentencePiece BPE, 50 MB", "less", "raw/mistral/tokenizer.model"),
    Data("SentencePiece Unigram, 50 MB", "less", "raw/t5/spiece.model"),
    Data("Meta's Llama 3, 50 MB", "less", "raw/llama3/tokenizer.model"),
    Data("Meta's Llama 4, 50 MB", "less", "raw/llama4/tokenizer.model"),
    Data("tekken.json, 50 MB", "less", "raw/tekken/tekken.json"),
    Data("vocab.json and merges.txt, 50 MB", "less", "raw/gpt2/vocab.json"),
]
FORMATS = [Data(f"{name} format", format=name) for name in _SUFFIXES if name != "parquet"]
MEGATRON = FORMATS[0]
SHORT_MEGATRON = replace(SHORT, title="50-byte rows, megatron format", format="megatron")
S3, S3_MEGATRON, S3_GZIP, S3_TINY = (
    replace(data, title=f"S3, {data.title}", on_s3=True)
    for data in (USUAL, MEGATRON, GZIP, Data("300 tiny files, 1 MB", "fewer-tiny-files"))
)


def cases() -> Iterator[Case]:
    everywhere = [USUAL, SHORT, LONG, TINY, S3]
    stored = [*everywhere, *FORMATS, SHORT_MEGATRON, S3_MEGATRON]
    for data in *stored, HALF, *SHAPES, *FILE_KINDS, *BACKENDS, S3_GZIP, S3_TINY:
        # T5 has no pieces for much of the corpus's code and CJK.
        yield Case("run", data, ("encode", "write"), {"max_reject_share": 1} if "t5" in data.tokenizer else {})
    yield from (Case("run", data, ("encode", "write"), options) for data in LABELLED for options in ({}, *SELECTIONS))
    yield from (Case("verify", data, ("re-encode",)) for data in (*stored, HALF))
    yield from (Case("verify", data, ("re-encode",), {"deep": True}) for data in (USUAL, SHORT))
    yield from (Case("repair", data, ("write",)) for data in (*stored, ID_LINES))
    yield from (Case("migrate", data, ("look up", "write"), edit="remap") for data in (*everywhere, MEGATRON))
    yield Case("migrate", USUAL, ("write",), edit="partial")
    yield from (Case("doctor", replace(data, title=data.tokenizer)) for data in (USUAL, *BACKENDS) if data.converted)
    yield from (Case("pack", data, ("write",), {"seq_len": 2048}) for data in everywhere)
    yield Case("pack", MEGATRON, ("write",))
    for command in "show", "report":
        yield from (Case(command, data) for data in (USUAL, TINY, S3))


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield from map(str, value if isinstance(value, list) else [value])


class Bench(ExitStack):
    """The resources that cases share: the shapes, the S3 server, and the outputs of `run` that other commands read."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self._shapes = shapes
        self._work = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()
        self._outputs: dict[Data, str] = {}

    @cached_property
    def _s3(self) -> Any:
        fs = self.enter_context(seaweedfs()).fs
        fs.mkdir(BUCKET)
        # A bucket gets its volumes with its first write, and many at once may fail meanwhile.
        fs.pipe_file(f"{BUCKET}/ready", b"1")
        return fs

    def measure(self, case: Case, way: str) -> Measured:
        output = self._fresh(case.data)
        command = self._bare(case, output) if way == "parts" else self._ours(case, way, output)
        run = measure(command, watch_memory=way == "cli")
        is_read_later = any(other.data == case.data and other.command != "run" for other in cases())
        if case.command == "run" and way != "parts" and is_read_later and case.data not in self._outputs:
            self._outputs[case.data] = output
        elif not case.data.on_s3:
            shutil.rmtree(output, ignore_errors=True)
        return run

    def _fresh(self, data: Data) -> str:
        return f"{f's3://{BUCKET}' if data.on_s3 else self._work}/{next(self._numbers)}"

    def _input(self, data: Data) -> str:
        folder = self._shapes[data.shape]
        if not data.on_s3:
            return str(folder)
        if not self._s3.exists(remote := f"s3://{BUCKET}/{data.shape}"):
            self._s3.put(str(folder), remote, recursive=True)
        return remote

    def _source(self, case: Case) -> tuple[str, str]:
        """Return the input of a command, and a glob for the data files in that input."""
        data = case.data
        if case.command == "run" or data == ID_LINES:
            return self._input(data), f"{self._input(data)}/*"
        if data not in self._outputs:
            self.measure(Case("run", data), "api")
        return self._outputs[data], f"{self._outputs[data]}/shards/*.{_SUFFIXES[data.format]}"

    def _tokenizers(self, case: Case) -> list[str]:
        name = case.data.tokenizer
        own = name if name.startswith("tiktoken:") else str(MATERIAL / name)
        return [own, str(migration.edited(Path(own), case.edit, self._work / case.edit))] if case.edit else [own]

    def _ours(self, case: Case, way: str, output: str) -> Command:
        command, data, tokenizer = case.command, case.data, self._tokenizers(case)[-1]
        options = dict(case.options)
        if command in ("run", "repair", "migrate") or data == ID_LINES:
            options["tokenizer"] = tokenizer
        if command in ("run", "repair", "migrate", "pack", "report"):
            options["output"] = output + (".html" if command == "report" else "")
        if command in ("run", "repair", "pack"):
            options["format"] = data.format
        if command == "run" and data == HALF:
            options["max_reject_share"] = 1
        if data.tokenizer == "bert":
            options["eos"] = "[SEP]"
        if not data.converted:
            base = options.pop("tokenizer").removeprefix("tiktoken:")
            (config := self._work / "config.yaml").write_text(f"tokenizer: {{base: {base}, convert: false}}")
            options["config"] = str(config)
        source = tokenizer if command == "doctor" else self._source(case)[0]
        if way == "api":
            return [sys.executable, "-c", _CALL, command, source, json.dumps(options)]
        return shardsmith(command, source, *_flags(options))

    def _bare(self, case: Case, output: str) -> Command:
        job: dict[str, Any] = {"steps": case.steps or (), "tokenizers": self._tokenizers(case)}
        if case.command not in ("run", "doctor") and case.data != ID_LINES:
            names = ["manifest.json", "records/*.json"] if case.command == "report" else ["manifest.json"]
            job["descriptions"] = [f"{self._source(case)[0]}/{name}" for name in names]
        if case.steps is not None:
            job |= {"files": self._source(case)[1], "output": output, "format": case.data.format}
        if case.command == "verify" and not case.options:
            job["sample"] = _VERIFY_SAMPLE
        if "seq_len" in case.options:
            job["columns"] = ["input_ids", "attention_mask", "labels"]
        return [sys.executable, "-m", "benchmarks.peers.bare_libraries", json.dumps(job)]


def cells(bench: Bench, case: Case, rounds: int) -> list[str]:
    runs = [[bench.measure(case, way) for way in ("cli", "parts", "api")] for _ in range(rounds)]
    by_way = list(zip(*runs, strict=True))
    cli, parts, api = (statistics.median(run.seconds for run in each) for each in by_way)
    cli_cpu, parts_cpu, _ = (statistics.median(run.cpu_seconds for run in each) for each in by_way)
    ratio = max(cli, api) / parts
    return [
        *(f"{seconds:.2f}" for seconds in (cli, api, parts)),
        f"**{ratio:.1f}x**" if ratio > LIMIT else f"{ratio:.1f}x",
        f"{cli_cpu / parts_cpu:.1f}x",
        f"{max(run.tree_bytes for run in by_way[0]) / 1e6:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose `command: input` this matches")
    parser.add_argument("--scale", type=float, default=1, help="of every shape's size, to try things out")
    parser.add_argument("--shapes", type=Path, default=ROOT / ".cache/shapes", help="where shapes are kept")
    add_save_option(parser)
    options = parser.parse_args()
    chosen = [case for case in cases() if re.search(options.only, f"{case.title}: {case.data.title}")]
    if not chosen:
        parser.error(f"no row matches {options.only!r}")
    if any(case.data.on_s3 for case in chosen) and not shutil.which("weed"):
        parser.error("put SeaweedFS's `weed` on the PATH, or leave out S3 with --only '^(?!.*S3)'")
    print(f"{CORES} cores, scale {options.scale:g}, {options.rounds} round(s). Unless a row says otherwise:")
    print("200 MB of text as local Parquet, to Parquet, with GPT-2. The ratio is that of the slower of CLI and API.")
    failures = []
    shapes = Shapes(options.corpus.resolve(), options.shapes, options.scale)
    with recording("workloads", options.save), Bench(shapes) as bench:
        table("command", "input", "CLI, s", "API, s", "its parts, s", "ratio", "ratio of CPU time", "peak MB")
        for case in chosen:
            try:
                row(f"`{case.title}`", case.data.title, *cells(bench, case, options.rounds))
            except SystemExit as failure:
                # One broken command must not cost the other rows.
                row(f"`{case.title}`", case.data.title, "failed", *[""] * 5)
                failures.append(str(failure))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
