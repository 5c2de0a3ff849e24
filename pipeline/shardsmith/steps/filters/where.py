"""`--where`. The reader has evaluated the condition, since only the reader sees all the columns of the input."""

from shardsmith.core.batch import Batch, Flags
from shardsmith.core.columns import MEETS_WHERE


def keep(batch: Batch, sql: str) -> Flags:
    return batch.flags(MEETS_WHERE)
