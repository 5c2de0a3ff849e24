"""The Parquet files of an output, read a few columns or rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.core.batch import Offsets
from shardsmith.dataset.schema import StoredFile
from shardsmith.sources.reading import damaged
from shardsmith.storage import Location

ReadOptions = Mapping[str, Sequence[str | int | None]]
"""Column -> the values of which it must have one."""

_BUFFER_BYTES = 1 << 16


@contextmanager
def parquet_file(folder: Location, file: StoredFile) -> Iterator[pq.ParquetFile]:
    location = folder / file.path
    try:
        with location.open(file.bytes, _BUFFER_BYTES) as stream:
            yield pq.ParquetFile(stream)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(f"{location} is damaged ({' '.join(str(error).split())[:120]})") from None


def matching(rows: pa.Table | pa.RecordBatch, wanted: ReadOptions) -> Offsets:
    fits = np.full(len(rows), wanted.keys() <= set(rows.schema.names))
    for name, values in wanted.items() if fits.any() else ():
        fits &= np.asarray(pc.is_in(rows[name], pa.array(values)))
    return np.flatnonzero(fits)
