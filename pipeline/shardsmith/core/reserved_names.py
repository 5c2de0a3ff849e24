"""An input may have a column that is named like one of ours, as Dolma has `source`. It is kept as `source_`."""

from collections.abc import Collection

from shardsmith.core.columns import STORED, TRANSIENT
from shardsmith.core.inherited import READ_FROM

SUFFIX = "_"


def is_reserved(name: str) -> bool:
    # Spark and DuckDB ignore the case of a column's name.
    return name.lower() in STORED or name.lower() in READ_FROM or name in TRANSIENT


def input_name(kept: str, columns: Collection[str] = ()) -> str:
    """Return the column that a kept one is read from: `source` for `source_`, unless there is a `source_` itself."""
    bare = kept.removesuffix(SUFFIX)
    return bare if kept not in columns and is_reserved(bare) else kept
