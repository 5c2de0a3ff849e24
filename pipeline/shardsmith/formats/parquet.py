"""Parquet token shards: one row for each sequence, with its provenance."""

from dataclasses import replace
from typing import cast

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, cast_exactly, concatenate
from shardsmith.core.columns import IGNORED_LABEL
from shardsmith.core.recipe import Recipe
from shardsmith.formats import parquet_card, provenance
from shardsmith.formats.base import GROUP_TOKENS, File, Format, NewFile, ShardSpec
from shardsmith.formats.page_index import GroupIndex
from shardsmith.formats.token_pages import PagedWriter

# A page holds whole sequences, with about this many ids.
_PAGE_TOKENS = 1 << 18
# The pages of a packed shard are what a rank fetches, so they are smaller, which makes the shard about 3% larger.
# A long document makes a long page, hence the lower figure.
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
    """Gathers batches into row groups."""

    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        self._recipe, self._schema = spec.recipe, provenance.table_schema(spec)
        self._writer = PagedWriter(new_file(".parquet"), self._schema, _page_tokens(spec.recipe), _OPTIONS)
        self._held: list[Batch] = []
        self._held_tokens = 0

    def write(self, batch: Batch) -> None:
        self._held.append(batch)
        self._held_tokens += len(batch.ids)
        if self._held_tokens >= GROUP_TOKENS:
            self._flush()

    def _flush(self) -> None:
        held, self._held, self._held_tokens = self._held, [], 0
        if not held:
            return
        # A column that a batch lacks, as it does those of the tokens, is filled with nulls.
        others = pa.Table.from_batches([provenance.stored_table(batch, self._schema) for batch in held])
        tokens = _joined_tokens(held)
        tokens = replace(tokens, ids=cast_exactly(tokens.ids, self._recipe.dtype))
        pages = self._writer.write_group(tokens, others)
        if self._recipe.packing:
            self._writer.write_index(GroupIndex(pages, [] if self._recipe.seq_len else tokens.lengths.tolist()))

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._writer.close()


def _joined_tokens(batches: list[Batch]) -> Batch:
    """Join the ids and the masks of batches whose columns may differ."""
    if len(batches) == 1:
        return batches[0]
    joined = concatenate([replace(batch, rows=batch.rows.select([])) for batch in batches])
    if batches[0].attention is None:
        return joined
    return replace(joined, attention=np.concatenate([cast(Flags, batch.attention) for batch in batches]))


def _page_tokens(recipe: Recipe) -> int:
    if not recipe.packing:
        return _PAGE_TOKENS
    return _PAGE_TOKENS_OF_ROWS if recipe.seq_len else _PAGE_TOKENS_OF_DOCUMENTS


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
    # Its ids are compressed to about a byte each.
    packed_block_bytes=4 << 10,
    holds_mask=True,
    holds_rows=True,
    guide=parquet_card.make_guide,
    check_guide=parquet_card.check_card,
    reads_stray=_reads_stray,
)
