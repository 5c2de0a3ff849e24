"""The checks of `--where` that take more than one file's schema. They run before any work."""

from collections.abc import Callable, Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Batch
from shardsmith.core.column_paths import all_paths, type_at
from shardsmith.core.condition import parse_condition
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.sources.where import FAILED


class UnknownColumnError(ConfigError):
    """An option names a column that no input has."""


def unknown_column(name: str, found: Collection[str], option: str) -> UnknownColumnError:
    return UnknownColumnError(
        f"No input has a column {name!r}. They have {some_of(map(repr, found), 20) or 'none'}."
        f"{did_you_mean(name, found)} Correct {option}."
    )


def refuse_unknown_columns(sql: str | None, read_schemas: Callable[[list[str]], Iterable[pa.Schema]]) -> None:
    """Refuse a column that no input has, even if the condition provides for its NULL. It is likely a typo.

    A file that lacks any other column of the condition is refused when it is probed.
    """
    missing = [] if sql is None else sorted(parse_condition(sql).nullable)
    found: dict[str, None] = {}
    for schema in read_schemas(missing) if missing else ():
        missing = [name for name in missing if type_at(schema, name) is None]
        if not missing:
            return
        found |= dict.fromkeys(all_paths(schema))
    if missing:
        raise unknown_column(missing[0], found, "--where")


def refuse_failing_condition(first_rows: Batch, place: str) -> None:
    """Refuse a condition that gives an error for most of a file's first rows. A few such rows are only rejects."""
    if not first_rows.has("reason"):
        return
    failed = first_rows.rows.filter(pc.equal(first_rows.rows["reason"], FAILED))
    if 2 * len(failed) > len(first_rows):
        raise ConfigError(
            f"--where fails for {len(failed):,} of the first {len(first_rows):,} rows of {place}. In row "
            f"{failed['row'][0].as_py():,}: {failed['detail'][0].as_py().rstrip('.')}. "
            "Correct the condition. TRY_CAST gives NULL where CAST fails."
        )
