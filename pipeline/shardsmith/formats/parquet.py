"""Parquet token shards: one row for each sequence, with its provenance."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.batch import Batch
from shardsmith.recipe import Recipe

SUFFIX = ".parquet"
GROUP_TOKENS = 1 << 20
"""About one row group. It bounds the memory of the writer, and of whoever reads the shard."""


def schema_of(recipe: Recipe, has_id: bool) -> pa.Schema:
    columns = {
        "input_ids": pa.list_(pa.type_for_alias(recipe.dtype)),
        "attention_mask": pa.list_(pa.int8()) if recipe.pad_to else None,
        "source": pa.string(),
        "row": pa.int64(),
        "id": pa.string() if has_id else None,
        "piece": pa.int32() if recipe.max_length else None,
        "exact": pa.bool_(),
    }
    return pa.schema({name: kind for name, kind in columns.items() if kind is not None})


class Writer:
    def __init__(self, path: Path, recipe: Recipe, has_id: bool) -> None:
        self._schema = schema_of(recipe, has_id)
        self._held: list[pa.RecordBatch] = []
        self._held_tokens = 0
        # Ids written as four planes of bytes compress well and fast, as the high planes barely vary.
        # A dictionary or statistics of ids would cost more time than all the rest.
        self._writer = pq.ParquetWriter(
            path,
            self._schema,
            compression="zstd",
            compression_level=1,
            use_dictionary=["source", "attention_mask.list.element"],
            column_encoding={"input_ids.list.element": "BYTE_STREAM_SPLIT"},
            write_statistics=["source", "row"],
            write_batch_size=1 << 16,
        )

    def write(self, batch: Batch) -> None:
        # Arrow's casts are checked: an id or an offset that does not fit raises.
        offsets = pa.array(batch.offsets).cast(pa.int32())
        ids = pa.array(batch.ids).cast(self._schema.field("input_ids").type.value_type)
        columns = {"id": pa.nulls(len(batch), pa.string()), "input_ids": pa.ListArray.from_arrays(offsets, ids)}
        columns |= zip(batch.rows.schema.names, batch.rows.columns, strict=True)
        if batch.mask is not None:
            columns["attention_mask"] = pa.ListArray.from_arrays(offsets, batch.mask.view(np.int8))
        self._held.append(pa.record_batch([columns[name] for name in self._schema.names], schema=self._schema))
        self._held_tokens += len(batch.ids)
        if self._held_tokens >= GROUP_TOKENS:
            self._flush()

    def _flush(self) -> None:
        held, self._held, self._held_tokens = self._held, [], 0
        if held:
            self._writer.write_table(pa.Table.from_batches(held))

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._writer.close()
