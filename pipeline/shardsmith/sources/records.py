"""Read every field of every row of an evaluation file, as plain Python values.

Benchmarks are also published in three shapes that a corpus does not have: as one JSON object around all rows, as CSV
without a header, and as text with one item on each line.
"""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.errors import DataError
from shardsmith.sources import archives, arrow, delimited, jsonl_lines, kinds, plain_text, reading
from shardsmith.sources.csv_rows import RowReader
from shardsmith.sources.discovery import InputFile

Record = dict[str, Any]

_BUFFER_BYTES = 1 << 20
_LONGEST_LINE = 1 << 28
_STEP_ROWS = 1024
# A shorter list of objects is rather the choices of one question. A column's name has fewer words than a question.
_FEWEST_WRAPPED_ROWS, _FEWEST_WORDS_OF_DATA = 10, 8
_MEND = "Mend it, since a row that is skipped would go unchecked."


def read_records(file: InputFile) -> Iterator[Record]:
    """Yield the rows in order. A row that cannot be read raises a `DataError`, and the caller names the file."""
    with reading._bad_content(), file.location.open(file.stat.size, _BUFFER_BYTES) as stream:
        if (kind := reading.find_kind(file.source, stream)) != kinds.TAR:
            yield from _READERS[kind](stream)
        else:
            for name, kind, member in archives.open_members(stream):
                with archives.naming(name):
                    yield from _READERS[kind](member)
    reading.check_unchanged(file)


def _read_parquet(stream: io.BufferedReader) -> Iterator[Record]:
    parquet = pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
    return _read_batches(parquet.iter_batches(_STEP_ROWS, use_threads=False))


def _read_arrow(stream: io.BufferedReader) -> Iterator[Record]:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    return _read_batches(arrow.read_batches(stream, size))


def _read_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    for batch in batches:
        batch.validate(full=True)
        # Python cannot hold every time that Arrow can.
        yield from batch.select(
            [at for at, each in enumerate(batch.schema) if not pa.types.is_temporal(each.type)]
        ).to_pylist()


def _read_json(stream: io.BufferedReader) -> Iterator[Record]:
    records = _read_objects(stream)
    first = list(itertools.islice(records, 2))
    return itertools.chain(_unwrap(first[0]) if len(first) == 1 else first, records)


def _unwrap(whole: Record) -> list[Record]:
    """Return the rows of a file that is one object, such as `{"examples": [...]}`. The first gets the other fields."""
    if rows := _as_rows(whole):
        return rows
    lists = {name: rows for name, value in whole.items() if (rows := _as_rows(value))}
    if not lists:
        return [whole]
    longest = max(lists, key=lambda name: len(lists[name]))
    first, *rest = lists[longest]
    others = {f"_{name}" if name in first else name: value for name, value in whole.items() if name != longest}
    return [first | others, *rest]


def _as_rows(value: Any) -> list[Record]:
    """Return the objects that a list or an object consists of, if they are many. An object's keys are their ids."""
    if isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()):
        value = [{"id": key} | each for key, each in value.items()]
    is_long_list = isinstance(value, list) and len(value) >= _FEWEST_WRAPPED_ROWS
    return value if is_long_list and all(isinstance(each, dict) for each in value) else []


def _read_objects(stream: io.BufferedReader) -> Iterator[Record]:
    for lines in jsonl_lines.batches(stream, _LONGEST_LINE):
        for number, line in lines:
            try:
                record = jsonl_lines.parse(line)
            except (ValueError, RecursionError):
                raise DataError(f"its line {number:,} is not valid JSON", _MEND) from None
            if not isinstance(record, dict):
                raise DataError(f"its line {number:,} is not a JSON object", _MEND)
            yield record


def _read_cells(stream: io.BufferedReader, usual_delimiter: str) -> Iterator[Record]:
    reader = RowReader(stream, usual_delimiter)
    if any(len(name.split()) >= _FEWEST_WORDS_OF_DATA for name in reader.names):
        first, reader.names = reader.names, [str(number) for number in range(len(reader.names))]
        yield dict(zip(reader.names, first, strict=True))
    elif len(set(reader.names)) < len(reader.names):
        raise DataError("two of its columns have the same name", "Name each column in the first row.")
    for cells, faults in reader.blocks(reader.names, _BUFFER_BYTES):
        if faults:
            raise DataError(f"it has a broken row ({next(iter(faults.values())).detail})", _MEND)
        for row in cells.to_pylist():
            yield {name: _decode(cell) for name, cell in row.items()}


def _read_text(stream: io.BufferedReader) -> Iterator[Record]:
    if len(text := plain_text.read_document(stream, _LONGEST_LINE)) > _LONGEST_LINE:
        raise DataError(f"it is one document of over {_LONGEST_LINE:,} bytes", "Save its items as JSON Lines.")
    yield from ({"text": _decode(line)} for line in text.splitlines() if line.strip())


def _decode(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise DataError("it is not UTF-8", "Save it as UTF-8.") from None


_READERS: dict[str, Callable[[io.BufferedReader], Iterator[Record]]] = {
    "parquet": _read_parquet,
    "arrow": _read_arrow,
    "jsonl": _read_json,
    "json": _read_json,
    "csv": partial(_read_cells, usual_delimiter=delimited.CSV.usual_delimiter),
    "tsv": partial(_read_cells, usual_delimiter=delimited.TSV.usual_delimiter),
    "text": _read_text,
}
