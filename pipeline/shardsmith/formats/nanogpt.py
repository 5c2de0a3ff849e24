"""nanoGPT: ids with no header and no index. Any `.bin` that no other format detects is read so. It is only read."""

import io
import math

import numpy as np

from shardsmith.formats import megatron
from shardsmith.formats.base import Files, Format, ShardFault, Stream

_HEADER_BYTES = 1 << 12


def describe_saved_array(files: Files) -> Stream:
    """Read the header of a file from `np.save`, if it is one. A trainer would take that header for ids."""
    data = files["data"]
    head = io.BytesIO(data.head(_HEADER_BYTES))
    if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        return Stream()
    try:
        major, _ = np.lib.format.read_magic(head)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(head)
    except Exception:  # NumPy lets the errors of Python's own parser through.
        raise ShardFault("bad_header", "its NumPy header is damaged", "Restore the file.") from None
    if dtype.kind not in "iu" or not dtype.isnative or by_column or len(shape) not in (1, 2) or min(shape) < 0:
        cause = f"it holds a NumPy array of {dtype} with the shape {shape}, not a run or rows of integers"
        raise ShardFault("bad_header", cause, "Leave it out, or save the ids in C order.")
    if max(shape) > data.size:
        raise ShardFault("bad_header", "its NumPy header counts more ids than the file has bytes", "Restore the file.")
    row_length = shape[1] if len(shape) == 2 else None
    return Stream(dtype.name, "its NumPy header", head.tell(), math.prod(shape), row_length, has_numpy_header=True)


FORMAT = Format("nanogpt", ".bin", "uint32", "nanoGPT", check_files=megatron.check_files, describe=describe_saved_array)
