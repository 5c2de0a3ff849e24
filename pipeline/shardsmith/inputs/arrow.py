"""Arrow input: the files of a folder that `datasets` saved."""

import io
from collections.abc import Iterator

import pyarrow as pa

from shardsmith.inputs.layout import Columns, Part, Rows, choose_in_schema, evenly, select

STREAM_MAGIC = b"\xff\xff\xff\xff"
FILE_MAGIC = b"ARROW1"


def _open(file: io.BufferedReader) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if file.peek(len(FILE_MAGIC)).startswith(FILE_MAGIC):
        whole = pa.ipc.open_file(file)
        return whole.schema, map(whole.get_batch, range(whole.num_record_batches))
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def probe(file: io.BufferedReader, wanted: str | None, part_bytes: int) -> tuple[Columns, list[Part]]:
    return choose_in_schema(_open(file)[0], wanted), [Part(file.seek(0, io.SEEK_END))]


def read(file: io.BufferedReader, columns: Columns, part: Part, max_bytes: int) -> Rows:
    return evenly(_read(file, columns, part))


def _read(file: io.BufferedReader, columns: Columns, part: Part) -> Rows:
    for batch in _open(file)[1]:
        # Arrow trusts a file's offsets. Checked as bytes, since bad UTF-8 is the fault of one row only.
        text = batch[columns.text]
        as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}.get(text.type)
        (text.view(as_bytes) if as_bytes else text).validate(full=True)
        yield select(batch, columns), file.tell() / part.size
