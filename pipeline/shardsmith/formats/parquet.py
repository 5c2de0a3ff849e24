"""Parquet token shards: one row for each sequence, with its provenance."""

from dataclasses import replace
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Flags, cast_exactly, concatenate
from shardsmith.core.columns import IGNORED_LABEL
from shardsmith.formats import parquet_card, provenance
from shardsmith.formats.base import GROUP_TOKENS, File, Format, NewFile, ShardSpec
from shardsmith.formats.token_pages import PagedWriter

# A page of a packed shard holds whole sequences, with about this many ids. Pages are what a rank fetches,
# and these make a shard about 3% larger than Arrow's own. A long document makes a long page, hence the lower figure.
_PAGE_TOKENS_OF_ROWS, _PAGE_TOKENS_OF_DOCUMENTS = 1 << 14, 1 << 12
# Ids have the plain encoding, since Spark and fastparquet cannot read integers that are split into planes.
# fastparquet also fails on lists in pages of version 2.
# A dictionary or statistics of ids would cost more time than all the rest.
_OPTIONS = {
    "compression": "zstd",
    "compression_level": 1,
    "use_dictionary": ["source", "source.list.element"],
    "write_statistics": ["source", "row"],
    "data_page_version": "1.0",
}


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
    return provenance.stored_table(batch, schema, **lists)


class _ParquetWriter:
    """Gathers batches into row groups. A subclass writes them."""

    def __init__(self, spec: ShardSpec) -> None:
        self.schema = provenance.table_schema(spec)
        self._held: list[Batch] = []
        self._held_tokens = 0

    def write(self, batch: Batch) -> None:
        self._held.append(batch)
        self._held_tokens += len(batch.ids)
        if self._held_tokens >= GROUP_TOKENS:
            self._flush()

    def _flush(self) -> None:
        held, self._held, self._held_tokens = self._held, [], 0
        if held:
            self.write_group(held)

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self.finish()

    def write_group(self, batches: list[Batch]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


class _PlainWriter(_ParquetWriter):
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._writer = pq.ParquetWriter(new_file(".parquet"), self.schema, write_batch_size=1 << 16, **_OPTIONS)

    def write_group(self, batches: list[Batch]) -> None:
        self._writer.write_table(pa.Table.from_batches([table(batch, self.schema) for batch in batches]))

    def finish(self) -> None:
        self._writer.close()


class _PackedWriter(_ParquetWriter):
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._recipe = spec.recipe
        page_tokens = _PAGE_TOKENS_OF_ROWS if spec.recipe.seq_len else _PAGE_TOKENS_OF_DOCUMENTS
        self._writer = PagedWriter(new_file(".parquet"), self.schema, page_tokens, _OPTIONS)

    def write_group(self, batches: list[Batch]) -> None:
        rows = batches[0] if len(batches) == 1 else concatenate(batches)
        if self._recipe.seq_len and len(batches) > 1:
            rows = replace(rows, attention=np.concatenate([cast(Flags, batch.attention) for batch in batches]))
        # A column that the batch lacks, as it does those of the tokens, is filled with nulls.
        others = pa.Table.from_batches([provenance.stored_table(rows, self.schema)])
        rows = replace(rows, ids=cast_exactly(rows.ids, self._recipe.dtype))
        self._writer.write_group(rows, others, lists_lengths=not self._recipe.seq_len)

    def finish(self) -> None:
        self._writer.close()


def _open_writer(new_file: NewFile, spec: ShardSpec) -> _ParquetWriter:
    return _PackedWriter(new_file, spec) if spec.recipe.packing else _PlainWriter(new_file, spec)


def _reads_stray(path: str, file: File, is_likely: bool) -> bool:
    # pyarrow and Spark read a folder's Parquet files whatever their names are.
    return "/." not in path and (is_likely or file.head(4) == b"PAR1")


FORMAT = Format(
    "parquet",
    ".parquet",
    "int32",
    "datasets",
    is_flat=False,
    writer=_open_writer,
    # Its ids are compressed to about a byte each.
    packed_block_bytes=4 << 10,
    holds_mask=True,
    holds_rows=True,
    guide=parquet_card.make_guide,
    check_guide=parquet_card.check_card,
    reads_stray=_reads_stray,
)
