"""Write rows of the corpus as each kind of input file that is neither Parquet, Arrow nor JSON Lines."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

Members = Iterable[tuple[str, bytes]]


def _lines(rows: pa.Table) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows.to_pylist()).encode()


def _delimited(rows: pa.Table, delimiter: str) -> bytes:
    pyarrow.csv.write_csv(rows, buffer := io.BytesIO(), pyarrow.csv.WriteOptions(delimiter=delimiter))
    return buffer.getvalue()


def _long_zstd(data: bytes) -> bytes:
    from backports import zstd

    # The frame does not state its size, so its reader needs the whole window.
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def _texts(rows: pa.Table) -> Iterator[tuple[str, bytes]]:
    return ((f"{number:06}.txt", text.encode()) for number, text in enumerate(rows["text"].to_pylist()))


def _tar(members: Members) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def _tar_of_lines(rows: pa.Table) -> bytes:
    return _tar((f"{start:06}.jsonl", _lines(rows.slice(start, 500))) for start in range(0, len(rows), 500))


# For each kind, the suffix of its files, and what makes the content of one.
_KINDS: dict[str, tuple[str, Callable[[pa.Table], bytes]]] = {
    "json-array": (".json", lambda rows: json.dumps(rows.to_pylist(), indent=2).encode()),
    "csv": (".csv", lambda rows: _delimited(rows, ",")),
    "tsv": (".tsv", lambda rows: _delimited(rows, "\t")),
    "xz": (".jsonl.xz", lambda rows: lzma.compress(_lines(rows), preset=0)),
    "bzip2": (".jsonl.bz2", lambda rows: bz2.compress(_lines(rows))),
    "long-zstd": (".jsonl.zst", lambda rows: _long_zstd(_lines(rows))),
    "tar-of-lines": (".tar.gz", lambda rows: gzip.compress(_tar_of_lines(rows), 1)),
    "tar-of-texts": (".tar", lambda rows: _tar(_texts(rows))),
}


def write_kind(kind: str, pieces: Iterable[pa.Table], folder: Path) -> None:
    """Write a file for each piece. Plain text gets a folder for each piece instead, and Delta a commit."""
    for number, rows in enumerate(pieces):
        if kind == "delta":
            from deltalake import write_deltalake

            write_deltalake(folder, rows, mode="append")
        elif kind == "texts":
            (folder / f"{number:04}").mkdir()
            for name, data in _texts(rows):
                (folder / f"{number:04}" / name).write_bytes(data)
        else:
            suffix, make = _KINDS[kind]
            (folder / f"{number:04}{suffix}").write_bytes(make(rows))
