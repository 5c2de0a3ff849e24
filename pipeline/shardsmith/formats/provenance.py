"""The columns that say where each row came from: part of a Parquet shard, and a side file of any other."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Offsets, offsets_of
from shardsmith.core.columns import (
    CHAT,
    ENDS,
    MIX_SOURCE,
    PADDING,
    PROVENANCE,
    REPEAT,
    SEQ_LENGTHS,
    STARTS,
    is_metadata,
)
from shardsmith.core.inherited import swap_places
from shardsmith.formats.base import File, ShardFault, ShardSpec

SUFFIX = ".provenance.parquet"


# What stays true of a row when its shard becomes the source.
_STILL_TRUE = [*map(PROVENANCE.field, ["id", "piece", STARTS, ENDS]), pa.field("tokens", pa.int64())]
_STILL_TRUE += map(PROVENANCE.field, ["source", "row"])


def table_schema(spec: ShardSpec) -> pa.Schema:
    """Return the columns of a shard that holds its ids and its provenance in one table."""
    columns = {"input_ids": pa.list_(pa.type_for_alias(spec.recipe.dtype))}
    if spec.recipe.pad_to or spec.recipe.seq_len:
        columns["attention_mask"] = pa.list_(pa.int8())
    if spec.masked:
        columns["labels"] = pa.list_(pa.int32())
    return pa.schema(columns | fields(spec))


def fields(spec: ShardSpec) -> dict[str, pa.DataType]:
    """Return the provenance and the metadata that a shard stores. A column that could not vary is left out."""
    recipe = spec.recipe
    has_pieces = recipe.max_length or recipe.seq_len
    may_be_cut = has_pieces or recipe.token_rows
    varies = {"id": spec.has_id, "piece": has_pieces, STARTS: may_be_cut, ENDS: may_be_cut}
    varies |= {"origin": bool(recipe.packing), CHAT: bool(recipe.packing)}
    varies |= dict.fromkeys([MIX_SOURCE, REPEAT], recipe.mixture is not None)
    columns = {field.name: field.type for field in (*PROVENANCE, *recipe.metadata) if varies.get(field.name, True)}
    if not recipe.seq_len:
        return columns
    return {name: pa.list_(kind) for name, kind in ({SEQ_LENGTHS: pa.int32()} | columns).items()}


def table(batch: Batch, schema: pa.Schema, **own: pa.Array) -> pa.RecordBatch:
    """Return the columns of the schema, from `own` or else from the batch. An edge that is not marked is whole."""
    for name in STARTS, ENDS:
        if name in schema.names and schema.field(name).type == pa.bool_():
            own[name] = pa.array(batch.flags(name))
    columns = dict(zip(batch.rows.schema.names, batch.rows.columns, strict=True)) | own
    return replace(batch, rows=pa.record_batch(columns)).columns(schema)


def stored_table(batch: Batch, schema: pa.Schema, **own: pa.Array) -> pa.RecordBatch:
    """Do as `table` does, for a shard. There, `source` and `row` are the place that a row inherits, if it has one."""
    return swap_places(table(batch, schema, **own))


def count(file: File) -> int:
    with file.location.open(file.size, 1 << 16) as stream:
        return int(pq.ParquetFile(stream).metadata.num_rows)


def readable_fields(file: File) -> list[pa.Field]:
    """List the columns that `read` gives for each document, other than `tokens`. A packed row is no document."""
    with file.location.open(file.size, 1 << 16) as stream:
        schema = pq.ParquetFile(stream).schema_arrow
    return [] if SEQ_LENGTHS in schema.names else [each for each in _readable(schema) if each.name != "tokens"]


def _readable(schema: pa.Schema) -> list[pa.Field]:
    return [field for field in schema if is_metadata(field.name) or field in _STILL_TRUE]


def read(file: File, start: int, count: int) -> pa.Table:
    """Read some rows of a side file for a command that takes its shard as an input."""
    with file.location.open(file.size, 1 << 16) as stream:
        parquet = pq.ParquetFile(stream)
        names = [field.name for field in _readable(parquet.schema_arrow)]
        is_packed = SEQ_LENGTHS in parquet.schema_arrow.names
        bounds = offsets_of([parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)])
        groups = np.flatnonzero((bounds[1:] > start) & (bounds[:-1] < start + count)).tolist()
        rows = parquet.read_row_groups(groups, [*names, SEQ_LENGTHS, "row"] if is_packed else names, use_threads=False)
    rows = rows.slice(start - int(bounds[groups[0]]), count) if groups else rows
    if "tokens" not in names or rows["tokens"].null_count:
        raise ShardFault("bad_index", f"{file.name} does not give each row's `tokens`", "Restore or remove it.")
    if not is_packed:
        return rows
    padding = padding_of(rows)
    return pa.table(
        {"tokens": rows["tokens"], PADDING: padding, STARTS: packed_edges(len(rows)), ENDS: packed_edges(len(rows))}
    )


def padding_of(rows: pa.Table | pa.RecordBatch) -> Offsets:
    """Return how many padding ids end each packed row. A padded row has one more length than it has pieces."""
    lengths, pieces = (pc.list_value_length(rows[name]).to_numpy() for name in (SEQ_LENGTHS, "row"))
    return np.where(lengths > pieces, pc.list_flatten(rows[SEQ_LENGTHS]).to_numpy()[lengths.cumsum() - 1], 0)


def packed_edges(count: int) -> pa.Array:
    """Mark an edge of each packed row as a cut, since such a row is not a document."""
    return pa.repeat(False, count)
