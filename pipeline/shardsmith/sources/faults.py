"""Mark the rows that a reader rejects. The step `drop_unparsed` then enters them in the ledger."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.columns import LINE_BYTES, LINE_ROWS, MEETS_WHERE

_SCHEMA = pa.schema(
    {
        "reason": pa.string(),
        "detail": pa.string(),
        "text": pa.large_binary(),
        LINE_BYTES: pa.int64(),
        LINE_ROWS: pa.int64(),
    }
)


class Fault(NamedTuple):
    """Why a row is rejected. Its fields are those of `_SCHEMA`."""

    reason: str
    detail: str
    excerpt: bytes
    size: int
    rows: int = 1
    """How many rows of the file the reject stands for."""


def with_faults(batch: pa.RecordBatch, faults: Mapping[int, Fault]) -> pa.RecordBatch:
    """Mark these rows of a batch of selected columns."""
    if not faults:
        return batch
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    for number, field in enumerate(_SCHEMA):
        values = pa.array([faults[row][number] if row in faults else None for row in range(len(batch))], field.type)
        columns[field.name] = pc.coalesce(values, columns[field.name]) if field.name in columns else values
    if MEETS_WHERE in columns:
        # The condition cannot judge a row that could not be read.
        columns[MEETS_WHERE] = pc.or_(columns[MEETS_WHERE], pa.array([row in faults for row in range(len(batch))]))
    return pa.record_batch(columns)
