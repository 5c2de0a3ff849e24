"""The columns that say where each row came from: part of a Parquet shard, and a side file of any other."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.core.batch import CHAT, ENDS, STARTS, Batch
from shardsmith.formats.base import File, ShardFault, ShardSpec

SUFFIX = ".provenance.parquet"
SEQ_LENGTHS = "seq_lengths"
"""In a packed row: the length of each piece, and then that of the padding if there is any."""
PADDING = "padding"
"""From `read`, for packed rows: how many of their last ids are padding."""
_CARRIED = {"id": pa.string(), "piece": pa.int32(), STARTS: pa.bool_(), ENDS: pa.bool_(), "tokens": pa.int64()}


def table_schema(spec: ShardSpec) -> pa.Schema:
    """Return the columns of a shard that holds its ids and its provenance in one table."""
    columns = {"input_ids": pa.list_(pa.type_for_alias(spec.recipe.dtype))}
    if spec.recipe.pad_to or spec.recipe.seq_len:
        columns["attention_mask"] = pa.list_(pa.int8())
    if spec.masked:
        columns["labels"] = pa.list_(pa.int32())
    return pa.schema(columns | fields(spec))


def fields(spec: ShardSpec) -> dict[str, pa.DataType]:
    if not spec.recipe.seq_len:
        return of_piece(spec)
    return {name: pa.list_(kind) for name, kind in ({SEQ_LENGTHS: pa.int32()} | of_piece(spec)).items()}


def of_piece(spec: ShardSpec) -> dict[str, pa.DataType]:
    recipe = spec.recipe
    has_pieces = recipe.max_length or recipe.seq_len
    may_be_cut = has_pieces or recipe.token_rows
    columns = {
        "origin": pa.int32() if recipe.packing else None,
        "source": pa.string(),
        "row": pa.int64(),
        "id": pa.string() if spec.has_id else None,
        "piece": pa.int32() if has_pieces else None,
        STARTS: pa.bool_() if may_be_cut else None,
        ENDS: pa.bool_() if may_be_cut else None,
        "exact": pa.bool_(),
        CHAT: pa.bool_() if recipe.packing else None,
    }
    return {name: kind for name, kind in columns.items() if kind is not None}


def table(batch: Batch, schema: pa.Schema, **own: pa.Array) -> pa.RecordBatch:
    def column(field: pa.Field) -> pa.Array:
        if field.name in own:
            return own[field.name]
        if field.name in (STARTS, ENDS) and field.type == pa.bool_():
            return pa.array(batch.flags(field.name))
        return batch.rows[field.name] if batch.has(field.name) else pa.nulls(len(batch), field.type)

    return pa.record_batch(list(map(column, schema)), schema=schema)


def count(file: File) -> int:
    with file.location.open(file.size, 1 << 16) as stream:
        return int(pq.ParquetFile(stream).metadata.num_rows)


def read(file: File) -> pa.Table:
    """The columns of a side file that a later command carries on. It is as small as its shard is."""
    parquet = pq.ParquetFile(pa.BufferReader(file.head(file.size)))
    names = [field.name for field in parquet.schema_arrow if _CARRIED.get(field.name) == field.type]
    rows = parquet.read(names, use_threads=False).combine_chunks()
    if "tokens" not in names or rows["tokens"].null_count:
        raise ShardFault("bad_index", f"{file.name} does not give each row's `tokens`", "Restore or remove it.")
    if SEQ_LENGTHS not in parquet.schema_arrow.names:
        return rows
    lists = parquet.read([SEQ_LENGTHS, "row"], use_threads=False)
    lengths, pieces = (pc.list_value_length(column).to_numpy() for column in lists.columns)
    padding = pc.list_flatten(lists[SEQ_LENGTHS]).to_numpy()[lengths.cumsum() - 1] * (lengths > pieces)
    return pa.table(
        {"tokens": rows["tokens"], PADDING: padding, STARTS: packed_edges(len(rows)), ENDS: packed_edges(len(rows))}
    )


def packed_edges(count: int) -> pa.Array:
    """A packed row is no document, so to the rules both of its edges are cuts."""
    return pa.repeat(False, count)
