"""Ids back to back with no header: nanoGPT's `.bin`, and the token file of every binary format."""

import io
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Offsets
from shardsmith.formats import provenance
from shardsmith.formats.base import Files, Format, NewFile, ShardFault, ShardSpec, Stream

_HEADER_BYTES = 1 << 12


def describe_saved_array(files: Files) -> Stream:
    """Read the header of a file from `np.save`, if it is one. A trainer would take that header for ids."""
    data = files["data"]
    head = io.BytesIO(data.head(_HEADER_BYTES))
    if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        return Stream()
    try:
        major, _ = np.lib.format.read_magic(head)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(head)
    except Exception:  # NumPy lets the errors of Python's own parser through.
        raise ShardFault("bad_header", "its NumPy header is damaged", "Restore the file.") from None
    if dtype.kind not in "iu" or not dtype.isnative or by_column or len(shape) not in (1, 2) or min(shape) < 0:
        cause = f"it holds a NumPy array of {dtype} with the shape {shape}, not a run or rows of integers"
        raise ShardFault("bad_header", cause, "Leave it out, or save the ids in C order.")
    if max(shape) > data.size:
        raise ShardFault("bad_header", "its NumPy header counts more ids than the file has bytes", "Restore the file.")
    row_length = shape[1] if len(shape) == 2 else None
    return Stream(dtype.name, "its NumPy header", head.tell(), math.prod(shape), row_length)


FORMAT = Format("nanogpt", ".bin", "uint32", describe=describe_saved_array)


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
