"""Find the columns that options name in a file: --keep-columns, --id-column, --where and --text-template.

Each may be a column, a dotted path into one, or a partition key. Tables and JSON share this module.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import pyarrow as pa

from shardsmith.core.column_paths import all_paths, root_of, type_at
from shardsmith.core.columns import STORED
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.core.inherited import READ_FROM, has_place
from shardsmith.core.reserved_names import input_name
from shardsmith.sources.layout import ColumnError, ReadOptions
from shardsmith.sources.partitions import Partition
from shardsmith.sources.texts import holds_paragraphs
from shardsmith.sources.where import Where, bind_where


class WhereError(ColumnError):
    """The condition does not fit a file. Another condition takes a new output, so no work should be done first."""


class Named(NamedTuple):
    """What a file has of the named columns. `Columns` describes the fields."""

    metadata: dict[str, str]
    partition: Partition
    where: Where | None
    roots: tuple[str, ...]
    unused: tuple[str, ...]


def required_paths(options: ReadOptions) -> list[str]:
    """List the named columns that every file must have. Without one, its rows would be lost or cut short unnoticed."""
    paths = [name for name in (options.text_column, options.id_column) if name]
    paths += options.template.columns if options.template else []
    if options.where:
        paths += [name for name in options.where.columns if name not in options.where.nullable]
    return list(dict.fromkeys(paths))


def find_named(schema: pa.Schema, own: list[str], rivals: Collection[str], options: ReadOptions) -> Named:
    """Check a file's columns against the options. `own` lists the columns that make its documents.

    For JSON, the schema is that of the first lines.
    """
    partition = {key: value for key, value in options.partition.items() if type_at(schema, key) is None}
    if options.text_column in own:
        _require(options.text_column or "", schema, (), "Correct --text-column.")
    if options.id_column:
        _require(options.id_column, schema, (), "Correct --id-column.")
    for name in options.template.columns if options.template else ():
        _require(name, schema, partition, "Correct --text-template.")
        kind = type_at(schema, name)
        if kind is not None and pa.types.is_nested(kind) and not holds_paragraphs(kind):
            raise ColumnError(f"its column {name!r} holds {kind}, not text", "Correct --text-template.")
    if options.template and partition.keys() >= set(options.template.columns):
        raise ColumnError("the template names none of its columns, only keys of its path", "Correct --text-template.")
    kept = _kept(schema, options)
    stored = [*own, *kept.values()]
    read = [*stored, *rivals, *(options.where.columns if options.where else ())]
    roots = (root_of(path, schema.names) or path for path in read if type_at(schema, path) is not None)
    # Of token rows, the provenance and the masks are no user's columns.
    used = {*stored, *options.metadata.names, *(STORED if options.tokens else ())}
    used |= {input_name(name) for name in options.metadata.names} & partition.keys()
    unused = (*_unused(schema, used), *(key for key in partition if key not in used))
    return Named(kept, partition, _where(schema, partition, options), tuple(dict.fromkeys(roots)), unused)


def _kept(schema: pa.Schema, options: ReadOptions) -> dict[str, str]:
    """Map each kept column that the file has to its name there."""
    # In a shard, `source` is provenance, and must not stand in for a `source_` that only other shards have.
    is_shard = options.tokens is not None and has_place(schema)
    paths = {name: name if is_shard else input_name(name, schema.names) for name in options.metadata.names}
    kept = {name: path for name, path in paths.items() if name not in READ_FROM and type_at(schema, path) is not None}
    if has_place(schema):
        kept |= {name: READ_FROM[name] for name in paths if name in READ_FROM}
    return kept


def _where(schema: pa.Schema, partition: Collection[str], options: ReadOptions) -> Where | None:
    if not options.where:
        return None
    types = {name: kind for name in options.where.columns if (kind := type_at(schema, name)) is not None}
    for name in options.where.columns:
        if name not in (*types, *partition, *options.where.nullable):
            remedy = (
                "Correct --where, in which a text goes in single quotes. If only some files have the column, say "
                f"what holds for the others with `{name} IS NULL` or `{name} IS NOT NULL`."
            )
            raise WhereError(*_missing(name, schema, partition, remedy))
    try:
        return bind_where(options.where, types, [*partition, *(types if options.is_untyped else ())])
    except ConfigError as error:
        raise WhereError(error.cause) from None


def _require(name: str, schema: pa.Schema, partition: Collection[str], remedy: str) -> None:
    if name not in partition and type_at(schema, name) is None:
        raise ColumnError(*_missing(name, schema, partition, remedy))


def _missing(name: str, schema: pa.Schema, partition: Collection[str], remedy: str) -> tuple[str, str]:
    found = list(dict.fromkeys([*all_paths(schema), *partition]))
    cause = f"it has no column {name!r}, only {some_of(map(repr, found), 20)}"
    return cause, f"{did_you_mean(name, found)} {remedy}".lstrip()


def _unused(fields: pa.Schema | pa.StructType, used: Collection[str], prefix: str = "") -> Iterator[str]:
    """Name the columns that are left out. Of a struct that is partly used, name the other fields."""
    for field in fields:
        path = prefix + field.name
        if path in used:
            continue
        if pa.types.is_struct(field.type) and any(name.startswith(f"{path}.") for name in used):
            yield from _unused(field.type, used, f"{path}.")
        else:
            yield path
