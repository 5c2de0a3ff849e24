"""The shuffle's scratch files, which carry documents from map tasks to the next stage through the output folder.

A spill is one file with a segment for each partition. A segment holds ids, then any loss mask, then the documents'
other columns as an Arrow message.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardsmith.core.batch import Batch, cast_exactly, offsets_of
from shardsmith.core.columns import CHAT, MIX_SOURCE, PROVENANCE, REPEAT, WINDOW
from shardsmith.core.digests import digest
from shardsmith.core.errors import DataError, StorageError
from shardsmith.dataset.shard_writer import require_visible
from shardsmith.formats import provenance
from shardsmith.storage import Location, for_each, is_scratch, scratch_name

Segments = NDArray[Any]
"""An array of `SEGMENT` records. A large job has millions, too many to be Python objects."""
SEGMENT = np.dtype(
    [(name, "u8" if name == "hash" else "i8") for name in ("spill", "window", "start", "bytes", "tokens", "hash")]
)


class LostSpill(StorageError):
    """A spill is missing, or no longer holds what was written."""


@dataclass(frozen=True)
class Spills:
    """Writes, reads and removes the spills of one job."""

    folder: Location
    recipe: str
    dtype: str
    masked: bool
    metadata: pa.Schema
    is_mixture: bool = field(default=False, kw_only=True)
    """Whether each document says which copy it is, and which window it is bound for."""

    @property
    def schema(self) -> pa.Schema:
        """The columns of a whole document."""
        fields = [each for each in (*PROVENANCE, *self.metadata) if each.name not in ("piece", MIX_SOURCE, REPEAT)]
        if self.is_mixture:
            fields += [PROVENANCE.field(MIX_SOURCE), PROVENANCE.field(REPEAT), pa.field(WINDOW, pa.int64())]
        return pa.schema(fields)

    def conform(self, documents: Batch, origin: int, is_chat: bool) -> Batch:
        """Give the documents of an input the columns, the type of ids and the loss mask that a spill holds."""
        own = {"origin": np.full(len(documents), origin, np.int32), CHAT: np.full(len(documents), is_chat)}
        rows = provenance.table(documents, self.schema, **{name: pa.array(values) for name, values in own.items()})
        mask = None
        if self.masked:
            mask = np.ones(len(documents.ids), bool) if documents.mask is None else documents.mask
        return replace(documents, rows=rows, ids=cast_exactly(documents.ids, self.dtype), mask=mask)

    def check_node(self) -> None:
        require_visible(self.folder)

    def _file(self, spill: int) -> Location:
        # The name is a scratch name, so the next commit removes what a killed run has left.
        return self.folder / scratch_name(digest(f"{self.recipe} {spill}".encode()))

    def write(self, spill: int, parts: Iterable[tuple[int, Batch]]) -> Segments:
        """Write one segment for each batch. Each batch comes with the first window of its partition."""
        segments = []
        # No rerun reads a spill, so it need never reach the disk.
        with self.folder.spool(durable=False) as file:
            with self.folder.spooling():
                for window, batch in parts:
                    start, state = file.tell(), xxhash.xxh3_64()
                    rows = batch.rows.append_column("tokens", pa.array(batch.lengths)).serialize()
                    for data in batch.ids.data, b"" if batch.mask is None else batch.mask.data, rows:
                        file.write(data)
                        state.update(data)
                    segments.append((spill, window, start, file.tell() - start, len(batch.ids), state.intdigest()))
            self._file(spill).publish(file)
        return np.array(segments, SEGMENT)

    def read(self, segments: Segments) -> Batch:
        bounds = offsets_of(segments["tokens"])
        ids = np.empty(bounds[-1], self.dtype)
        mask = np.empty(len(ids), bool) if self.masked else None
        stored = self.schema.append(pa.field("tokens", pa.int64()))

        def load(number: int) -> pa.RecordBatch:
            data, at = self._read_segment(segments[number]), 0
            for values in (ids,) if mask is None else (ids, mask):
                own = values[bounds[number] : bounds[number + 1]]
                own[:] = np.frombuffer(data, own.dtype, len(own), at)
                at += own.nbytes
            return pa.ipc.read_record_batch(pa.py_buffer(data[at:]), stored)

        rows = pa.concat_batches(for_each(load, range(len(segments)), [self.folder]))
        return Batch(rows.drop_columns(["tokens"]), ids, offsets_of(rows["tokens"].to_numpy()), mask)

    def _read_segment(self, segment: Any) -> bytes:
        file, start = self._file(segment["spill"]), int(segment["start"])
        with suppress(DataError):
            data = file.read_range(start, start + int(segment["bytes"]))
            if xxhash.xxh3_64_intdigest(data) == segment["hash"]:
                return data
        raise LostSpill(
            f"The scratch file {file} was removed or changed. Check that nothing else changes the output, "
            "then run again; finished shards are kept."
        )

    def clear(self, but: Iterable[int] = ()) -> None:
        kept = {self._file(spill).path for spill in but}
        paths = [path for path in self.folder.files() if is_scratch(path) and path not in kept]
        for_each(lambda path: self.folder.at(path).remove(), paths, [self.folder])
