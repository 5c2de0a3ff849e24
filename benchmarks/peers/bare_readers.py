"""Part of the baseline: read the texts of the less usual kinds of input, each with its library alone."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

_BATCH_BYTES = 4 << 20
SUFFIXES = (".json", ".csv", ".tsv", ".xz", ".bz2", ".zst", ".tar", ".tar.gz")


def live_files(table: str) -> list[str]:
    from deltalake import DeltaTable

    return list(DeltaTable(table).file_uris())


def read_texts(path: str) -> Iterator[list[str]]:
    """Yield the texts of a local file, or of a folder of text files, in batches."""
    if path.endswith((".csv", ".tsv")):
        import pyarrow.csv

        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=_BATCH_BYTES)
        parsing = pyarrow.csv.ParseOptions(delimiter="\t" if path.endswith(".tsv") else ",", newlines_in_values=True)
        converting = pyarrow.csv.ConvertOptions(include_columns=["text"])
        return (batch["text"].to_pylist() for batch in pyarrow.csv.open_csv(path, reading, parsing, converting))
    return _in_batches(_documents(path))


def _documents(path: str) -> Iterator[str]:
    if Path(path).is_dir():
        for entry in os.scandir(path):
            with open(entry.path, "rb") as file:  # noqa: PTH123
                yield file.read().decode()
    elif path.endswith(".json"):
        # This is the fastest way, though it holds the whole file.
        yield from (row["text"] for row in msgspec.json.decode(Path(path).read_bytes()))
    elif ".tar" in path:
        import tarfile

        with tarfile.open(path) as archive:
            for member in archive:
                content: Any = archive.extractfile(member)
                yield from [content.read().decode()] if member.name.endswith(".txt") else _lines(content)
    else:
        with _decompressed(path) as content:
            yield from _lines(content)


def _decompressed(path: str) -> Any:
    if path.endswith(".xz"):
        import lzma

        return lzma.open(path)
    if path.endswith(".bz2"):
        import bz2

        return bz2.open(path)
    from backports import zstd

    return zstd.open(path, options={zstd.DecompressionParameter.window_log_max: 31})


def _lines(content: Any) -> Iterator[str]:
    return (msgspec.json.decode(line)["text"] for line in io.BufferedReader(content, 1 << 20))


def _in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
