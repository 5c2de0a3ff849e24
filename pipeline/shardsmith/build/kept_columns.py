"""`--keep-columns`: settle which metadata columns an output has, and their types, before any work."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from shardsmith.build.conditions import UnknownColumnError, refuse_unknown_columns, unknown_column
from shardsmith.config.commands import RepairConfig, RunConfig, WriteConfig
from shardsmith.core.column_paths import all_paths, type_at
from shardsmith.core.columns import is_metadata
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.core.inherited import OTHER_PLACE, READ_FROM, has_place, inherits
from shardsmith.core.metadata import NO_METADATA, unify
from shardsmith.core.reserved_names import SUFFIX, input_name, is_reserved
from shardsmith.dataset.writer import stored_metadata
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import ColumnError, ReadOptions
from shardsmith.sources.partitions import partition_types
from shardsmith.sources.reading import partition_of, probe, read_schema
from shardsmith.sources.shards.grouping import is_token_file
from shardsmith.storage import Location, for_each

Schemas = list[tuple[str, pa.Schema]]
"""The columns of each input, with the input's name."""

# A file without a schema shows its types only in its rows. All such files share this much reading.
_SAMPLE_BYTES = 256 << 20
_LEAST_SAMPLE_BYTES = 1 << 20
# This many files, and one more of each folder, show whether token rows say where they came from.
_FILES_FOR_PLACES = 64


def kept_from_files(names: list[str], config: WriteConfig, files: list[InputFile], output: Location) -> pa.Schema:
    """Return the schema of the named columns, or by default of the metadata in inputs that shardsmith wrote."""
    files = [file for file in files if not file.beside_shards]
    try:
        return _kept_from_files(names, config, files, output)
    except UnknownColumnError:
        if files and not is_token_file(files[0].location.path):
            _refuse_unreadable(files[0])
        raise


def _refuse_unreadable(file: InputFile) -> None:
    """An unreadable file, such as a Git LFS pointer, shows no columns. The option that names one is not at fault."""
    options = ReadOptions(None, None, None, part_bytes=_SAMPLE_BYTES, max_bytes=_SAMPLE_BYTES, bos=None, eos=0, size=0)
    try:
        with suppress(ColumnError):
            probe(file, options)
    except DataError as error:
        raise DataError(f"{file.location} cannot be read: {error.cause}", error.remedy) from None


def _kept_from_files(names: list[str], config: WriteConfig, files: list[InputFile], output: Location) -> pa.Schema:
    run = RunConfig.take_from(config)
    refuse_unknown_columns(run.where, lambda names: _schemas_in_turn(files, names))
    if not names:
        ours = _schemas(_one_of_each_folder([file for file in files if file.checksums]), [], with_partitions=False)
        names = [name for _, schema in ours for name in schema.names if is_metadata(name) and name not in READ_FROM]

    def have_places() -> bool:
        if not isinstance(config, RepairConfig):
            return False
        some = {file.source: file for file in (*files[:_FILES_FOR_PLACES], *_one_of_each_folder(files))}
        schemas = _schemas(list(some.values()), list(READ_FROM.values()), with_partitions=False, sample_bytes=0)
        return any(has_place(schema) for _, schema in schemas)

    return kept_columns(names, run.id_column, lambda names: _schemas(files, names), have_places, output)


def kept_columns(
    names: list[str],
    id_column: str | None,
    read_schemas: Callable[[list[str]], Schemas],
    have_places: Callable[[], bool],
    output: Location,
) -> pa.Schema:
    """Return the schema of the kept columns. Only a first run reads the inputs' types, which the output then keeps.

    `have_places` says whether rows may come with a `source` and a `row` of their own, for which the output needs room.
    """
    # A document's id is stored anyway.
    names = [name for name in dict.fromkeys(names) if not (name.lower() == "id" and id_column in (None, name))]
    if taken := [name for name in names if is_reserved(name)]:
        raise ConfigError(
            f"shardsmith has a column of its own named {some_of(map(repr, taken))}, so the input's needs another name. "
            f"Write {some_of(repr(name + SUFFIX) for name in taken)} in --keep-columns to keep it under that name."
        )
    stored = stored_metadata(output)
    if stored is not None and set(stored.names) - set(READ_FROM) == set(names):
        return stored
    sought = list(dict.fromkeys([*names, *map(input_name, names)]))
    fields = _common_fields(names, read_schemas(sought)) if names else []
    has_places = have_places() if stored is None else inherits(stored)
    return pa.schema([*fields, *(OTHER_PLACE if has_places else ())])


def columns_note(unused: Iterable[str]) -> list[str]:
    """Return the summary's note on the columns of the inputs that are not kept, if there are any."""
    names = sorted(set(unused))
    return [f"Columns that the output does not have: {some_of(names, 20)}"] if names else []


def _common_fields(names: list[str], schemas: Schemas) -> list[pa.Field]:
    def own(schema: pa.Schema) -> pa.Schema:
        kinds = {name: type_at(schema, input_name(name, schema.names)) for name in names}
        return pa.schema({name: kind for name, kind in kinds.items() if kind is not None}, schema.metadata)

    kept = unify((place, own(schema)) for place, schema in schemas)
    if missing := [name for name in names if name not in kept.names]:
        found = list(dict.fromkeys(name for _, schema in schemas for name in all_paths(schema)))
        raise unknown_column(missing[0], found, "--keep-columns")
    return [kept.field(name) for name in names]


def _one_of_each_folder(files: list[InputFile]) -> list[InputFile]:
    return list({posixpath.dirname(file.location.path): file for file in files}.values())


def _schemas_in_turn(files: list[InputFile], names: list[str]) -> Iterator[pa.Schema]:
    """Yield the schema of the first file, which often settles a question, and only then read the others."""
    for some in files[:1], files[1:]:
        yield from (schema for _, schema in _schemas(some, names, sample_bytes=_SAMPLE_BYTES * len(some) // len(files)))


def _schemas(
    files: list[InputFile], names: list[str], with_partitions: bool = True, sample_bytes: int = _SAMPLE_BYTES
) -> Schemas:
    sample_bytes = max(sample_bytes // max(len(files), 1), _LEAST_SAMPLE_BYTES)
    key_types = partition_types(map(partition_of, files)) if with_partitions else {}

    def read(file: InputFile) -> tuple[str, pa.Schema]:
        keys = [key for key in partition_of(file) if key in key_types]
        schema = NO_METADATA
        # An unreadable file is left for the run to report.
        with suppress(DataError):
            schema = read_schema(file, [name for name in names if name not in keys], sample_bytes)
        fields = [pa.field(key, key_types[key]) for key in keys if type_at(schema, key) is None]
        return str(file.location), pa.schema([*schema, *fields], schema.metadata)

    return for_each(read, files, [file.location for file in files])
