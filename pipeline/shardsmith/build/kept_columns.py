"""`--keep-columns`: settle which metadata columns an output has, and their types, before any work."""

import posixpath
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from shardsmith.core.columns import STORED, TRANSIENT, is_metadata
from shardsmith.core.errors import UNDECODABLE, ConfigError, DataError, did_you_mean, some_of
from shardsmith.core.metadata import NO_METADATA, unify
from shardsmith.dataset.schema import RECIPE_FILE, RecipeFile, decode
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.reading import read_schema
from shardsmith.storage import Location, for_each

Schemas = list[tuple[str, pa.Schema]]
"""The columns of each input, with the input's name."""

# A file without a schema shows its types only in its rows. All such files share this much reading.
_SAMPLE_BYTES = 256 << 20
_LEAST_SAMPLE_BYTES = 1 << 20


def kept_from_files(names: list[str], files: list[InputFile], output: Location) -> pa.Schema:
    """Return the schema of the named columns, or by default of the metadata in inputs that shardsmith wrote."""
    if not names:
        one_of_each_output = {posixpath.dirname(file.location.path): file for file in files if file.checksums}
        files = list(one_of_each_output.values())
        names = [name for _, schema in _schemas(files, []) for name in schema.names if is_metadata(name)]
    return kept_columns(names, lambda: _schemas([file for file in files if not file.beside_shards], names), output)


def kept_columns(names: list[str], read_schemas: Callable[[], Schemas], output: Location) -> pa.Schema:
    """Return the schema of the kept columns. Only a first run reads the inputs' types, which the output then keeps."""
    # A document's id is stored anyway.
    names = [name for name in dict.fromkeys(names) if name.lower() != "id"]
    if not names:
        return NO_METADATA
    # Spark and DuckDB ignore the case of a column's name.
    if taken := [name for name in names if name.lower() in STORED or name in TRANSIENT]:
        raise ConfigError(
            f"shardsmith has a column of its own named {some_of(map(repr, taken))}, so it cannot keep the input's. "
            "Rename that column in the input, or leave it out of --keep-columns."
        )
    if set((stored := _stored(output)).names) == set(names):
        return stored
    schemas = read_schemas()
    kept = unify((place, pa.schema([each for each in schema if each.name in names])) for place, schema in schemas)
    if missing := [name for name in names if name not in kept.names]:
        found = list(dict.fromkeys(name for _, schema in schemas for name in schema.names))
        raise ConfigError(
            f"No input has a column {missing[0]!r}. They have {some_of(map(repr, found), 20) or 'none to keep'}."
            f"{did_you_mean(missing[0], found)} Correct --keep-columns."
        )
    return pa.schema([kept.field(name) for name in names])


def _stored(output: Location) -> pa.Schema:
    with suppress(*UNDECODABLE):
        recipe = decode((output / RECIPE_FILE).read() or b"", RecipeFile, output / RECIPE_FILE).recipe
        if next((output / "shards").walk(), None):
            return recipe.metadata
    return NO_METADATA


def _schemas(files: list[InputFile], names: list[str]) -> Schemas:
    sample_bytes = max(_SAMPLE_BYTES // max(len(files), 1), _LEAST_SAMPLE_BYTES)

    def read(file: InputFile) -> tuple[str, pa.Schema]:
        # An unreadable file is left for the run to report.
        with suppress(DataError):
            return str(file.location), read_schema(file, names, sample_bytes)
        return str(file.location), NO_METADATA

    return for_each(read, files, [file.location for file in files])
