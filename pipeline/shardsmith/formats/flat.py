"""The writer that all flat formats share."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Offsets, cast_exactly, offsets_of
from shardsmith.formats import provenance
from shardsmith.formats.base import NewFile, ShardSpec

# The provenance is written in row groups of at most this size, so that its memory does not grow with the shard.
_GROUP_ROWS, _GROUP_BYTES = 1 << 17, 32 << 20


class FlatWriter:
    """Writes the ids, the loss mask and the provenance. A format adds its index in `index` or `finish`."""

    def __init__(self, new_file: NewFile, spec: ShardSpec, suffix: str, mask_suffix: str | None = None) -> None:
        self.new_file, self.spec = new_file, spec
        self.data = self.new_file(suffix)
        self._mask = self.new_file(mask_suffix) if mask_suffix and spec.masked else None
        self._schema = pa.schema(provenance.fields(spec) | {"tokens": pa.int64()})
        self._rows: list[pa.RecordBatch] = []
        self._held_rows = self._held_bytes = 0
        self.sequences = self.tokens = 0
        """What `index` has been given so far."""
        self._provenance: pq.ParquetWriter | None = None
        self._is_closed = False
        self.side_writers = ExitStack()

    def write(self, batch: Batch) -> None:
        self.data.write(cast_exactly(batch.ids, self.spec.recipe.dtype).data)
        if self._mask:
            self._mask.write((np.ones(len(batch.ids), bool) if batch.trained is None else batch.trained).data)
        self._rows.append(provenance.stored_table(batch, self._schema, tokens=pa.array(batch.lengths)))
        self._held_rows += len(batch)
        self._held_bytes += self._rows[-1].nbytes
        while self._held_rows >= _GROUP_ROWS or self._held_bytes >= _GROUP_BYTES:
            self._write_group()

    def index(self, rows: pa.Table, offsets: Offsets) -> None:
        """Take the provenance of the next rows, and the token at which each starts, followed by their end."""

    def finish(self) -> None:
        """Write whatever needs the totals."""

    def _write_group(self) -> None:
        held = pa.Table.from_batches(self._rows)
        rows, self._rows = held.slice(0, _GROUP_ROWS).combine_chunks(), held.slice(_GROUP_ROWS).to_batches()
        self._held_rows -= len(rows)
        self._held_bytes = sum(batch.nbytes for batch in self._rows) if self._held_rows else 0
        if self._provenance is None:
            options = {"compression": "zstd", "compression_level": 1, "use_dictionary": ["source"]}
            file = self.new_file(provenance.SUFFIX)
            self._provenance = pq.ParquetWriter(file, rows.schema, write_statistics=False, **options)
            self.side_writers.enter_context(self._provenance)
        self._provenance.write_table(rows)
        offsets = self.tokens + offsets_of(rows["tokens"].to_numpy())
        self.index(rows, offsets)
        self.sequences, self.tokens = self.sequences + len(rows), int(offsets[-1])

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with self.side_writers:
            if self._held_rows:
                self._write_group()
            if self.sequences:
                self.finish()
