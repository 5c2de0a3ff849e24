"""The writer that all flat formats share."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Offsets
from shardsmith.formats import provenance
from shardsmith.formats.base import NewFile, ShardSpec


class FlatWriter:
    """Writes the ids, the loss mask and the provenance. A format adds its header or index in `finish`."""

    def __init__(self, new_file: NewFile, spec: ShardSpec, suffix: str, mask_suffix: str | None = None) -> None:
        self.new_file, self.spec = new_file, spec
        self.data = self.new_file(suffix)
        self._mask = self.new_file(mask_suffix) if mask_suffix and spec.masked else None
        self._schema = pa.schema(provenance.fields(spec) | {"tokens": pa.int64()})
        self._rows: list[pa.RecordBatch] = []

    def write(self, batch: Batch) -> None:
        self.data.write(batch.ids.astype(self.spec.recipe.dtype, casting="same_value", copy=False).data)
        if self._mask:
            self._mask.write((np.ones(len(batch.ids), bool) if batch.trained is None else batch.trained).data)
        self._rows.append(provenance.table(batch, self._schema, tokens=pa.array(batch.lengths)))

    def finish(self, rows: pa.Table, lengths: Offsets) -> None:
        raise NotImplementedError

    def close(self) -> None:
        held, self._rows = self._rows, []
        if held:
            rows = pa.Table.from_batches(held).combine_chunks()
            options = {"compression": "zstd", "compression_level": 1, "use_dictionary": ["source"]}
            pq.write_table(rows, self.new_file(provenance.SUFFIX), write_statistics=False, **options)
            self.finish(rows, rows["tokens"].to_numpy())
