"""Read any tool's token files without shardsmith, and hash each document so that order does not matter."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from benchmarks.harness.megatron_index import read_index

Documents = Iterator[tuple[NDArray[Any], NDArray[Any]]]
"""Flat ids, and the length of each document in them."""


def megatron(path: Path) -> Documents:
    lengths, dtype = read_index(path.with_suffix(".idx").read_bytes())
    yield np.fromfile(path, dtype), lengths


def flat(path: Path) -> Documents:
    """Read ids that have no index. The last id is EOS, which also ends every other document."""
    ids = np.fromfile(path, "<u4")
    yield ids, np.diff(np.flatnonzero(ids == ids[-1]), prepend=-1)


def datatrove(path: Path) -> Documents:
    ends = np.fromfile(f"{path}.index", "<i8")
    if len(ends):
        yield np.fromfile(path, f"<u{path.stat().st_size // ends[-1]}"), np.diff(ends, prepend=0)


def parquet(path: Path) -> Documents:
    return of_batches(pq.ParquetFile(path).iter_batches(1024, columns=["input_ids"]))


def arrow(path: Path) -> Documents:
    return of_batches(pa.ipc.open_stream(path))


def of_batches(batches: Iterable[pa.RecordBatch]) -> Documents:
    for batch in batches:
        ids = batch["input_ids"]
        # Ray stores arrays of unequal length as tensors: their data beside their shape.
        if isinstance(ids, pa.ExtensionArray):
            ids = ids.storage
        if isinstance(ids, pa.StructArray):
            ids = ids.field("data")
        yield ids.flatten().to_numpy(), pc.list_value_length(ids).to_numpy()


_READERS: dict[str, Callable[[Path], Documents]] = {
    ".bin": megatron,
    ".u32": flat,
    ".ds": datatrove,
    ".parquet": parquet,
    ".arrow": arrow,
}


def digests(paths: Iterable[Path], before: Sequence[int] = (), after: Sequence[int] = ()) -> Counter[int]:
    """Count each document's hash. `before` and `after` are the BOS and EOS to add, if the tool writes none."""
    opening, closing = (np.array(ids, "<u4").tobytes() for ids in (before, after))
    found: Counter[int] = Counter()
    for path in paths:
        for ids, lengths in _READERS[path.suffix](path):
            for start, end in itertools.pairwise([0, *np.cumsum(lengths).tolist()]):
                found[xxhash.xxh3_64_intdigest(opening + ids[start:end].astype("<u4").tobytes() + closing)] += 1
    return found
