"""Inputs of unusual shapes, built from the corpus. The same corpus and scale give the same files."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tokenizers
import xxhash

from benchmarks.harness import corpora
from benchmarks.harness.file_kinds import write_kind
from benchmarks.harness.measuring import MATERIAL

_FILES = 8
_GROUP_BYTES = 4_000_000
_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]"


def _pieces(rows: pa.Table, count: int) -> Iterator[pa.Table]:
    bounds = np.linspace(0, len(rows), min(count, len(rows)) + 1, dtype=int).tolist()
    return (rows.slice(start, end - start) for start, end in itertools.pairwise(bounds))


def _write_parquet(rows: pa.Table, folder: Path, files: int = _FILES, group_bytes: float = _GROUP_BYTES) -> None:
    group_rows = int(np.clip(len(rows) * group_bytes / rows.nbytes, 1, len(rows)))
    for number, piece in enumerate(_pieces(rows, files)):
        # Arrow would otherwise put a thousand documents in one page, however large they are.
        options = {"compression": "zstd", "write_batch_size": min(group_rows, 1024)}
        pq.write_table(piece, folder / f"{number:04}.parquet", row_group_size=group_rows, **options)


def _write_lines(rows: pa.Table, folder: Path, files: int = _FILES, suffix: str = "") -> None:
    for number, piece in enumerate(_pieces(rows, files)):
        with pa.output_stream(folder / f"{number:04}.jsonl{suffix}") as file:
            file.write("".join(json.dumps(each) + "\n" for each in piece.to_pylist()).encode())


def _write_arrow(rows: pa.Table, folder: Path) -> None:
    for number, piece in enumerate(_pieces(rows, _FILES)):
        with pa.ipc.new_stream(folder / f"{number:04}.arrow", rows.schema) as writer:
            writer.write_table(piece, max_chunksize=1000)


def _numbered(texts: list[str] | pa.Array) -> pa.Table:
    return pa.table([pa.array(np.arange(len(texts))).cast(pa.string()), texts], schema=corpora.SCHEMA)


def _cut(rows: pa.Table, characters: int) -> pa.Table:
    """Cut the same text into rows of equal length."""
    text = "\n".join(rows["text"].to_pylist())
    return _numbered([text[start : start + characters] for start in range(0, len(text), characters)])


def _half_rejected(rows: pa.Table) -> pa.Table:
    """Spoil two rows in every four: one becomes blank, and one gets a byte that is not UTF-8."""
    texts = rows["text"].cast(pa.large_binary()).to_pylist()
    texts[1::4] = [b" "] * len(texts[1::4])
    texts[3::4] = [text + b"\xff" for text in texts[3::4]]
    return _numbered(pa.array(texts, pa.large_binary()).view(pa.large_string()))


def _labelled(rows: pa.Table) -> pa.Table:
    """Add columns like those of FineWeb. Half of the rows have a `score` over 2.5."""
    seeded, numbers = np.random.default_rng(0), range(len(rows))
    columns = {
        "url": [f"https://site-{seeded.integers(10**5)}.example.org/articles/{number}" for number in numbers],
        "language": seeded.choice(["en", "de", "zh", "fr"], len(rows)),
        "score": seeded.uniform(0, 5, len(rows)),
    }
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


def _unframed_ids(rows: pa.Table) -> pa.Table:
    compiled = tokenizers.Tokenizer.from_file(MATERIAL / "gpt2/tokenizer.json").compile()
    encodings = compiled.encode_batch(rows["text"].to_pylist(), encode_special_tokens=True)
    return pa.table({"id": rows["id"], "input_ids": [np.from_dlpack(each.ids_dlpack) for each in encodings]})


class Shapes:
    """A cache of input folders, by the name of their shape. Each folder is built on first use."""

    def __init__(self, corpus: Path, cache: Path, scale: float) -> None:
        self._corpus, self._scale = corpus, scale
        inputs = [(str(path.relative_to(corpus)), path.stat().st_size) for path in corpora.files(corpus)]
        self._folder = cache / xxhash.xxh32_hexdigest(repr((inputs, scale)).encode() + Path(__file__).read_bytes())
        self._builders: dict[str, Callable[[Path], None]] = {
            "usual": lambda to: _write_parquet(self._some(200), to),
            "less": lambda to: _write_parquet(self._some(50), to),
            "short": lambda to: _write_parquet(_cut(self._some(50), 50), to),
            "long": lambda to: _write_parquet(_cut(self._some(200), 20_000_000), to),
            "cjk": lambda to: _write_parquet(self._cjk(100), to),
            "one-group": lambda to: _write_parquet(self._some(2000), to, files=1, group_bytes=np.inf),
            "tiny-files": lambda to: _write_parquet(self._some(6, longest=4000), to, files=self._count(2000)),
            "fewer-tiny-files": lambda to: _write_parquet(self._some(1, longest=4000), to, files=self._count(300)),
            "rejected": lambda to: _write_parquet(_half_rejected(_cut(self._some(200), 1000)), to),
            "labelled": lambda to: _write_parquet(_labelled(self._some(200)), to),
            "labelled-lines": lambda to: _write_lines(_labelled(self._some(200)), to),
            "arrow": lambda to: _write_arrow(self._some(200), to),
            "lines": lambda to: _write_lines(self._some(200), to),
            "gzip": lambda to: _write_lines(self._some(200), to, suffix=".gz"),
            "one-gzip": lambda to: _write_lines(self._some(200), to, files=1, suffix=".gz"),
            "short-lines": lambda to: _write_lines(_cut(self._some(50), 50), to),
            "long-lines": lambda to: _write_lines(_cut(self._some(200), 20_000_000), to),
            "id-lines": lambda to: _write_lines(_unframed_ids(self._some(50)), to),
            "json-array": self._of_kind("json-array", 200),
            "csv": self._of_kind("csv", 200),
            "tsv": self._of_kind("tsv", 200),
            "xz": self._of_kind("xz", 100),
            "bzip2": self._of_kind("bzip2", 100),
            "long-zstd": self._of_kind("long-zstd", 200),
            "texts": self._of_kind("texts", 200),
            "tar-of-lines": self._of_kind("tar-of-lines", 200),
            "tar-of-texts": self._of_kind("tar-of-texts", 200),
            "delta": self._of_kind("delta", 200),
        }

    def __getitem__(self, name: str) -> Path:
        folder = self._folder / name
        if not folder.exists():
            shutil.rmtree(unfinished := folder.with_suffix(".unfinished"), ignore_errors=True)
            unfinished.mkdir(parents=True)
            self._builders[name](unfinished)
            unfinished.rename(folder)
        return folder

    @cached_property
    def _rows(self) -> pa.Table:
        return corpora.load(self._corpus)

    def _of_kind(self, kind: str, megabytes: float) -> Callable[[Path], None]:
        return lambda to: write_kind(kind, _pieces(self._some(megabytes), _FILES), to)

    def _count(self, full: int) -> int:
        return max(round(full * self._scale), 1)

    def _some(self, megabytes: float, longest: float = np.inf) -> pa.Table:
        return corpora.sample(self._rows, megabytes * self._scale, longest)

    def _cjk(self, megabytes: float) -> pa.Table:
        """Make documents from the corpus's lines that are mostly Chinese, Japanese or Korean."""
        texts = self._rows["text"].filter(pc.invert(pc.string_is_ascii(self._rows["text"])))
        lines = pc.list_flatten(pc.split_pattern(texts, "\n"))
        lines = lines.filter(pc.match_substring_regex(lines, _CJK))
        others = pc.utf8_length(pc.replace_substring_regex(lines, _CJK, ""))
        mostly = lines.filter(pc.less(pc.multiply(others, 2), pc.utf8_length(lines)))
        if not len(mostly):
            raise SystemExit(f"{self._corpus} holds no Chinese, Japanese or Korean text.")
        return _cut(corpora.sample(pa.table({"text": mostly}), megabytes * self._scale), 3000)
