"""The named columns of a flat shard. They lie in its provenance file, or in its path."""

import pyarrow as pa

from shardsmith.core.batch import Batch
from shardsmith.core.column_paths import column_at
from shardsmith.formats import provenance
from shardsmith.formats.base import Files
from shardsmith.sources.columns import Columns, with_named_columns
from shardsmith.sources.layout import ReadOptions
from shardsmith.sources.selecting import mark_where


def choose(files: Files, options: ReadOptions) -> Columns:
    columns = Columns(None, None)
    if not (options.where or len(options.metadata)):
        return columns
    fields = provenance.readable_fields(files["provenance"]) if "provenance" in files else []
    return with_named_columns(columns, pa.schema([*fields, pa.field("tokens", pa.int64())]), options)


def select(batch: Batch, columns: Columns) -> Batch:
    """Add the kept columns under their names, and mark the rows that meet the condition."""
    table = batch.with_column("tokens", batch.lengths).rows if columns.where or columns.metadata else batch.rows
    for name, path in columns.metadata.items():
        batch = batch.with_column(name, column_at(table, path))
    return Batch(mark_where(batch.rows, table, columns), batch.ids, batch.offsets, batch.mask, batch.attention)
