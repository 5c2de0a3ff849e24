"""Let a condition see each column in the type that its input has.

The output has one type for each column, which may be wider. But a float32 score of 0.7 is below 0.7 once it is a
float64, so the documents that one input gives would depend on the other inputs.
"""

import msgspec
import pyarrow as pa

from shardsmith.core.column_paths import root_of
from shardsmith.core.condition import parse_condition
from shardsmith.core.metadata import from_features, to_features
from shardsmith.core.recipe import MixtureRecipe


def with_own_types(mixture: MixtureRecipe, inputs: list[pa.Schema], output: pa.Schema) -> MixtureRecipe:
    """Note the types in the recipe, since `verify` applies the conditions without the inputs."""
    conditions = filter(None, [mixture.where, *(source.where for source in mixture.sources)])
    read = {root_of(path, output.names) for sql in conditions for path in parse_condition(sql).columns}
    types = []
    for schema in inputs:
        wide = [field for field in output if field.name in read and field.name in schema.names]
        narrow = [field.with_type(_narrowed(field.type, schema.field(field.name).type)) for field in wide]
        types.append(to_features(field for field in narrow if field not in wide))
    return msgspec.structs.replace(mixture, own_types=types) if any(types) else mixture


def _narrowed(wide: pa.DataType, own: pa.DataType) -> pa.DataType:
    """Return the input's type, but with all fields that the output's structs have, so that a plain cast gives it."""
    if pa.types.is_struct(wide):
        kinds = {field.name: field.type for field in own}
        return pa.struct([(each.name, _narrowed(each.type, kinds.get(each.name, each.type))) for each in wide])
    if pa.types.is_list(wide):
        return pa.list_(_narrowed(wide.value_type, own.value_type))
    return own


def in_own_types(rows: pa.RecordBatch, mixture: MixtureRecipe, origin: int) -> pa.RecordBatch:
    """Cast rows of one input back from the types of the output. That loses nothing, as it undoes a widening."""
    if not mixture.own_types or not 0 <= origin < len(mixture.own_types):
        return rows
    for field in from_features(mixture.own_types[origin]):
        values = rows[field.name].cast(field.type, safe=False)
        rows = rows.set_column(rows.schema.get_field_index(field.name), field, values)
    return rows
