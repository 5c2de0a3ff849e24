"""CSV and TSV input, plain or compressed. A cell is text as it was saved, so `NA` and `007` stay what they are."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.digests import digest
from shardsmith.core.errors import DataError
from shardsmith.core.metadata import GUESSED_TYPES
from shardsmith.sources.columns import ColumnError, Columns, choose_in_schema, no_columns
from shardsmith.sources.csv_rows import RowReader
from shardsmith.sources.faults import with_faults
from shardsmith.sources.layout import BATCH_BYTES, Part, ReadOptions, Rows
from shardsmith.sources.named_columns import WhereError
from shardsmith.sources.selecting import select

_PROBE_STEP = 4 << 10
_SAMPLE_STEP = 1 << 20
_SKETCH_ROWS = 2
# A kept column has the first of these types whose pattern all its cells match. 007 and 12e34 match none.
_PATTERNS = {
    pa.int64(): r"-?(0|[1-9]\d{0,17})",
    pa.float64(): r"-?(0|[1-9]\d{0,14})(\.\d+([eE]\d\d?)?|(\.\d+)?[eE][-+]\d\d?)?",
    pa.bool_(): "true|false|True|False|TRUE|FALSE",
}


@dataclass
class Delimited:
    """The input kind of one suffix. A file's header may show another delimiter than the usual one."""

    SUFFIXES: tuple[str, ...]
    usual_delimiter: str
    MAGIC: tuple[bytes, ...] = ()
    BUFFER_BYTES: int = 8 << 20

    def probe(self, file: io.BufferedReader, options: ReadOptions) -> tuple[Columns, list[Part]]:
        whole = Part(file.seek(0, io.SEEK_END))
        file.seek(0)
        reader = RowReader(file, self.usual_delimiter, options.max_bytes)
        if not reader.names:
            return no_columns(options), [whole]
        if options.tokens:
            raise ColumnError("it is CSV or TSV, which holds no lists of ids", "Save the ids as Parquet or JSON Lines.")
        try:
            schema = pa.schema([(name, pa.large_string()) for name in reader.names])
            columns = choose_in_schema(schema, replace(options, is_untyped=True))
        except WhereError:
            raise
        except ColumnError as error:
            raise ColumnError(f"{error} The first row of a CSV or TSV file must name its columns.") from None
        first: list[bytes | None] = []
        for cells, _ in reader.blocks(columns.all_names, _PROBE_STEP):
            if len(first := first + cells[0].to_pylist()) >= _SKETCH_ROWS:
                return columns, [replace(whole, sketch=_sketch(first[:_SKETCH_ROWS]))]
        return columns, [whole]

    def read_schema(self, file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
        reader = RowReader(file, self.usual_delimiter)
        fitting = {name: [pa.null(), *_PATTERNS] for name in names if name in reader.names}
        for cells, _ in reader.blocks(list(fitting), _SAMPLE_STEP) if fitting else ():
            for name, kinds in fitting.items():
                fitting[name] = [kind for kind in kinds if _all_are(_null_if_empty(cells[name]), kind)]
            if (sample_bytes := sample_bytes - _SAMPLE_STEP) <= 0:
                break
        types = {name: next(iter(fitting.get(name, [])), pa.string()) for name in reader.names}
        return pa.schema(types, metadata=GUESSED_TYPES)

    def read(self, file: io.BufferedReader, columns: Columns, part: Part, options: ReadOptions) -> Rows:
        reader = RowReader(file, self.usual_delimiter, options.max_bytes)
        for cells, faults in reader.blocks(columns.all_names, BATCH_BYTES):
            # The steps reject bad UTF-8 row by row.
            texts = [_null_if_empty(values).view(pa.large_string()) for values in cells.columns]
            [rows] = select(pa.record_batch(texts, cells.schema.names), columns)
            for field in options.metadata:
                if field.name in columns.metadata and field.type in _PATTERNS:
                    place = rows.schema.get_field_index(field.name)
                    rows = rows.set_column(place, field.name, _typed(rows[field.name], field))
            yield with_faults(rows, faults), file.tell() / part.size


CSV = Delimited((".csv",), ",")
TSV = Delimited((".tsv",), "\t")


def _sketch(documents: list[bytes | None]) -> str:
    """Make the sketch that JSON Lines of the same documents have."""
    return digest("".join(repr((each or b"").decode(errors="replace")) for each in documents).encode())[:16]


def _null_if_empty(cells: pa.Array) -> pa.Array:
    is_empty = pc.equal(pc.binary_length(cells), 0)
    return pc.if_else(is_empty, pa.scalar(None, cells.type), cells) if is_empty.true_count else cells


def _all_are(cells: pa.Array, kind: pa.DataType) -> bool:
    if kind == pa.null():
        return bool(cells.null_count == len(cells))
    return not _matches(cells, kind).false_count


def _matches(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({_PATTERNS[kind]})$")


def _typed(cells: pa.Array, field: pa.Field) -> pa.Array:
    if (matches := _matches(cells, field.type)).false_count:
        cell = cells.filter(pc.invert(matches))[0].as_py()
        raise DataError(
            f"its column {field.name!r} holds {cell[:40]!r}, which does not fit the type {field.type} that the "
            "output has for it",
            "Correct the cell or leave it empty, or do not keep the column.",
        )
    return cells.cast(field.type)
