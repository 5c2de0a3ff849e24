"""Parquet token shards: one row for each sequence, with its provenance."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch
from shardsmith.core.columns import IGNORED_LABEL
from shardsmith.formats import parquet_card, provenance
from shardsmith.formats.base import GROUP_TOKENS, File, Format, NewFile, ShardSpec


def table(batch: Batch, schema: pa.Schema) -> pa.RecordBatch:
    # Arrow's casts are checked: an id or an offset that does not fit raises.
    offsets = pa.array(batch.offsets).cast(pa.int32())
    values = {"input_ids": pa.array(batch.ids).cast(schema.field("input_ids").type.value_type)}
    if batch.attention is not None:
        values["attention_mask"] = batch.attention.view(np.int8)
    if "labels" in schema.names:
        ids = values["input_ids"].cast(pa.int32()).to_numpy()
        values["labels"] = ids if batch.trained is None else np.where(batch.trained, ids, IGNORED_LABEL)
    lists = {name: pa.ListArray.from_arrays(offsets, flat) for name, flat in values.items()}
    return provenance.table(batch, schema, **lists)


class _ParquetWriter:
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        self._schema = provenance.table_schema(spec)
        self._held: list[pa.RecordBatch] = []
        self._held_tokens = 0
        # Ids have the plain encoding, since Spark and fastparquet cannot read integers that are split into planes.
        # fastparquet also fails on lists in pages of version 2.
        # A dictionary or statistics of ids would cost more time than all the rest.
        self._writer = pq.ParquetWriter(
            new_file(".parquet"),
            self._schema,
            compression="zstd",
            compression_level=1,
            use_dictionary=["source", "source.list.element"],
            write_statistics=["source", "row"],
            write_batch_size=1 << 16,
            data_page_version="1.0",
        )

    def write(self, batch: Batch) -> None:
        self._held.append(table(batch, self._schema))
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


def _reads_stray(path: str, file: File, is_likely: bool) -> bool:
    # pyarrow and Spark read a folder's Parquet files whatever their names are.
    return "/." not in path and (is_likely or file.head(4) == b"PAR1")


FORMAT = Format(
    "parquet",
    ".parquet",
    "int32",
    "datasets",
    is_flat=False,
    writer=_ParquetWriter,
    holds_mask=True,
    holds_rows=True,
    guide=parquet_card.make_guide,
    check_guide=parquet_card.check_card,
    reads_stray=_reads_stray,
)
