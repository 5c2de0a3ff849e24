"""The fast route for lines of JSON that are plain documents. Arrow parses them into columns, without the GIL."""

import numpy as np
import pyarrow as pa
import pyarrow.json

from shardsmith.core.batch import raw_bytes


def plain_documents(lines: pa.LargeBinaryArray, text: str, id: str) -> pa.Table | None:
    """Return the columns `text` and `id`, or None unless every line is one strict JSON object with a text."""
    data, offsets = raw_bytes(lines)
    # Arrow takes no notice of line ends. But inside an object `}` is never followed by `{`, so each of these
    # lines holds whole objects; and if there are as many objects as lines, each holds one.
    if text == id or np.any(data[offsets[:-1]] != ord("{")) or np.any(data[offsets[1:] - 2] != ord("}")):
        return None
    # Arrow reads ahead in a thread of its own, which could not let go of Python's memory while Python exits.
    owned = pa.allocate_buffer(len(data))
    np.frombuffer(owned, np.uint8)[:] = data
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data))
    for id_type in pa.string(), pa.int64():
        schema = pa.schema({text: pa.large_string(), id: id_type})
        parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        try:
            rows = pyarrow.json.read_json(pa.BufferReader(owned), reading, parsing)
        except pa.ArrowInvalid:
            continue
        if len(rows) == len(lines) and not rows[text].null_count:
            return pa.table({"text": rows[text].cast(pa.large_binary()), "id": rows[id].cast(pa.string())})
        break
    return None
