"""The writer that all flat formats share."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Offsets
from shardsmith.formats import provenance
from shardsmith.formats.base import NewFile, ShardSpec

# The provenance is written in row groups of this size, so that its memory does not grow with the shard.
_GROUP_ROWS = 1 << 17


class FlatWriter:
    """Writes the ids, the loss mask and the provenance. A format adds its index in `index` or `finish`."""

    def __init__(self, new_file: NewFile, spec: ShardSpec, suffix: str, mask_suffix: str | None = None) -> None:
        self.new_file, self.spec = new_file, spec
        self.data = self.new_file(suffix)
        self._mask = self.new_file(mask_suffix) if mask_suffix and spec.masked else None
        self._schema = pa.schema(provenance.fields(spec) | {"tokens": pa.int64()})
        self._rows: list[pa.RecordBatch] = []
        self._held_rows = 0
        self._lengths: list[Offsets] = []
        self._provenance: pq.ParquetWriter | None = None
        self.side_writers = ExitStack()

    def write(self, batch: Batch) -> None:
        self.data.write(batch.ids.astype(self.spec.recipe.dtype, casting="same_value", copy=False).data)
        if self._mask:
            self._mask.write((np.ones(len(batch.ids), bool) if batch.trained is None else batch.trained).data)
        self._rows.append(provenance.table(batch, self._schema, tokens=pa.array(batch.lengths)))
        self._held_rows += len(batch)
        while self._held_rows >= _GROUP_ROWS:
            self._write_group()

    def index(self, rows: pa.Table, lengths: Offsets) -> None:
        """Take the provenance of the next rows, for an index that can be written as the shard grows."""

    def finish(self, lengths: Offsets) -> None:
        """Write whatever needs the lengths of all rows."""

    def _write_group(self) -> None:
        held = pa.Table.from_batches(self._rows)
        rows, self._rows = held.slice(0, _GROUP_ROWS).combine_chunks(), held.slice(_GROUP_ROWS).to_batches()
        self._held_rows -= len(rows)
        if self._provenance is None:
            options = {"compression": "zstd", "compression_level": 1, "use_dictionary": ["source"]}
            file = self.new_file(provenance.SUFFIX)
            self._provenance = pq.ParquetWriter(file, rows.schema, write_statistics=False, **options)
            self.side_writers.enter_context(self._provenance)
        self._provenance.write_table(rows)
        self._lengths.append(rows["tokens"].to_numpy())
        self.index(rows, self._lengths[-1])

    def close(self) -> None:
        with self.side_writers:
            if self._held_rows:
                self._write_group()
        lengths, self._lengths = self._lengths, []
        if lengths:
            self.finish(np.concatenate(lengths))
