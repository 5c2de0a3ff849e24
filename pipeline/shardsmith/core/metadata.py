"""The types of metadata columns. An output has one type for each column, whatever its inputs had.

The recipe and the dataset card both state those types as `datasets` does, as a list of features.
"""

import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from shardsmith.core.errors import ConfigError, DataError

Feature = dict[str, Any]
"""A column and its type, as in `{"name": "tags", "list": "string"}`."""
NO_METADATA = pa.schema([])
GUESSED_TYPES = {b"types": b"guessed"}
"""The metadata of a schema whose values are all saved as text, as in CSV, so that any column may stay text."""

# Parquet has no type of its own for these, or few of its readers know it.
_STORED_AS = {
    **dict.fromkeys([pa.large_string(), pa.string_view()], pa.string()),
    **dict.fromkeys([pa.large_binary(), pa.binary_view()], pa.binary()),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time32("ms"),
}
_MAY_BE_TEXT = (pa.null(), pa.string(), pa.large_string(), pa.string_view())
_FEATURE_NAMES = {"float": "float32", "double": "float64", "date32[day]": "date32"}


def _plain(kind: pa.DataType, untyped: pa.DataType) -> pa.DataType:
    """Return the type in which such values are stored. Parts that have only ever been null become `untyped`."""
    if isinstance(kind, pa.BaseExtensionType) and "pickle" not in kind.extension_name:
        return _plain(kind.storage_type, untyped)
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type, untyped)
    if pa.types.is_null(kind) or kind == pa.struct([]):
        return untyped
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain(field.type, untyped)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.MapType):
        return pa.list_(_plain(kind.field(0).type, untyped))
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return pa.timestamp("ms", kind.tz)
    if pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    if pa.types.is_nested(kind) or pa.types.is_interval(kind) or isinstance(kind, pa.BaseExtensionType):
        raise pa.ArrowTypeError(f"{kind} cannot be stored")
    return _STORED_AS.get(kind, kind)


def common_type(*kinds: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of all these types, such as a float for integers and floats, if any does."""
    try:
        schemas = [pa.schema({"": _plain(kind, pa.null())}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def unify(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """Return one schema with the columns of them all. Each schema comes with the name of its input."""
    kinds: dict[str, pa.DataType] = {}
    first_in: dict[str, str] = {}
    typed: set[str] = set()
    for place, schema in schemas:
        for name, kind in zip(schema.names, schema.types, strict=True):
            if common_type(kind) is None:
                raise ConfigError(f"The column {name!r} of {place} holds {kind}, which cannot be stored. Cast it.")
            earlier = kinds.get(name, pa.null())
            if pa.types.is_null(earlier):
                first_in[name] = place
            kinds[name] = common_type(earlier, kind)
            if schema.metadata != GUESSED_TYPES and kind not in _MAY_BE_TEXT:
                typed.add(name)
            if kinds[name] is None and name not in typed:
                kinds[name] = pa.string()
            if kinds[name] is None:
                raise ConfigError(
                    f"The kept column {name!r} holds {earlier} in {first_in[name]}, and {kind} in {place}. "
                    "An output has one type for each column, so cast one to the other, or do not keep it."
                )
    return pa.schema({name: _plain(kind, pa.string()) for name, kind in kinds.items()})


def conform(values: pa.Array, field: pa.Field) -> pa.Array:
    """Cast values to the type of their column in the output, or raise if that would change one of them."""
    if values.type == field.type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), field.type)
    try:
        if common_type(field.type, values.type) == field.type:
            try:
                return values.cast(field.type)
            except (pa.ArrowTypeError, pa.ArrowNotImplementedError):
                # Older releases of Arrow cast a struct only if it has the same fields in the same order.
                return pa.array(values.to_pylist(), field.type)
    except pa.ArrowException:
        pass
    raise DataError(
        f"its column {field.name!r} holds {values.type}, which does not fit the type {field.type} that the output has "
        "for it. Cast the column to one type in all inputs, and use a new output if that is another type."
    )


def to_features(schema: Iterable[pa.Field]) -> list[Feature]:
    return [{"name": field.name, **_to_feature(field.type)} for field in schema]


def _to_feature(kind: pa.DataType) -> Feature:
    if pa.types.is_struct(kind):
        return {"struct": to_features(kind)}
    if pa.types.is_list(kind):
        item = _to_feature(kind.value_type)
        return {"list": item.get("dtype", item)}
    return {"dtype": _FEATURE_NAMES.get(str(kind), str(kind))}


def from_features(features: list[Feature]) -> pa.Schema:
    return pa.schema([(feature["name"], _from_feature(feature)) for feature in features])


def _from_feature(feature: Feature | str) -> pa.DataType:
    if isinstance(feature, dict):
        if "struct" in feature:
            return pa.struct(list(from_features(feature["struct"])))
        return pa.list_(_from_feature(feature["list"])) if "list" in feature else _from_feature(feature["dtype"])
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", feature):
        return pa.timestamp(*zoned.groups())
    if decimal := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", feature):
        return getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
    return pa.type_for_alias(feature)
