"""Arrow input: the files of a folder that `datasets` saved."""

import io
from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardsmith.sources.columns import TEXT_AS_BYTES, ColumnError, Columns, choose_in_schema, no_columns
from shardsmith.sources.layout import Part, ReadOptions, Rows, evenly
from shardsmith.sources.selecting import select

_STREAM_MAGIC = b"\xff\xff\xff\xff"
_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = _STREAM_MAGIC + bytes(4)
SUFFIXES: tuple[str, ...] = (".arrow",)
MAGIC: tuple[bytes, ...] = (_STREAM_MAGIC, _FILE_MAGIC)
BUFFER_BYTES = 8 << 20


def _open(file: io.BufferedReader) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if file.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC):
        whole = pa.ipc.open_file(file)
        return whole.schema, map(whole.get_batch, range(whole.num_record_batches))
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def probe(file: io.BufferedReader, options: ReadOptions) -> tuple[Columns, list[Part]]:
    schema, batches = _open(file)
    try:
        columns = choose_in_schema(schema, options)
    except ColumnError:
        if any(map(len, batches)):
            raise
        columns = no_columns(options)
    return columns, [Part(file.seek(0, io.SEEK_END))]


def read_schema(file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
    return _open(file)[0]


def read(file: io.BufferedReader, columns: Columns, part: Part, options: ReadOptions) -> Rows:
    return evenly(_read(file, columns, part))


def _read(file: io.BufferedReader, columns: Columns, part: Part) -> Rows:
    for batch in read_batches(file, part.size):
        # Arrow trusts a file's offsets and indices.
        for name in columns.all_names:
            _as_bytes(batch[name]).validate(full=True)
        for selected in select(batch, columns):
            yield selected, file.tell() / part.size


def read_batches(file: io.BufferedReader, size: int) -> Iterator[pa.RecordBatch]:
    """Yield the batches of a file of this size, with all their columns. They are not validated."""
    is_stream = not file.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC)
    yield from filter(len, _open(file)[1])
    # A stream has no footer. Cut between batches, or followed by more, it would read as complete.
    if is_stream:
        end = file.tell()
        file.seek(max(end - len(_END_OF_STREAM), 0))
        if end != size or file.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise pa.ArrowInvalid("the Arrow stream does not end where the file does")


def _as_bytes(values: pa.Array) -> pa.Array:
    """View text as bytes, because bad UTF-8 is the fault of one row, not of the file."""
    if pa.types.is_dictionary(values.type):
        return pa.DictionaryArray.from_arrays(values.indices, _as_bytes(values.dictionary))
    return values.view(TEXT_AS_BYTES[values.type]) if values.type in TEXT_AS_BYTES else values
