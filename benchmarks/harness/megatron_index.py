"""Read and write Megatron's `.idx` file with NumPy alone, so that peers and comparisons need no shardsmith code."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HEADER = struct.Struct("<9sQBQQ")
_CODES = {"int32": 4, "uint16": 8}


def write_index(path: Path, lengths: NDArray[Any], dtype: str = "int32") -> None:
    """Write an index in which each document is one sequence."""
    count = len(lengths)
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    with path.open("wb") as file:
        file.write(_HEADER.pack(b"MMIDIDX\0\0", 1, _CODES[dtype], count, count + 1))
        file.writelines([lengths.astype("<i4").data, starts.data, np.arange(count + 1, dtype="<i8").data])


def read_index(index: bytes) -> tuple[NDArray[np.int32], str]:
    """Return the lengths of the sequences, and the type of their ids."""
    _, _, code, count, _ = _HEADER.unpack_from(index)
    dtype = next(name for name, known in _CODES.items() if known == code)
    return np.frombuffer(index, "<i4", count, _HEADER.size), dtype
