"""LitGPT's `PackedDataset`, which TinyLlama uses too: a 24-byte header, then a fixed number of ids. It is only read."""

import struct

from shardsmith.formats.base import Files, Format, ShardFault, Stream

_HEADER = struct.Struct("<7sQBQ")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


def _detect(files: Files) -> bool:
    return files["data"].head(8).startswith(b"LITPKDS")


def _describe(files: Files) -> Stream:
    head = files["data"].head(_HEADER.size)
    if len(head) < _HEADER.size:
        raise ShardFault("bad_header", f"it ends after {len(head):,} bytes, inside its LitGPT header", "Restore it.")
    _, version, code, tokens = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        cause = f"its LitGPT header has version {version} and type code {code}, not version 1 with integer ids"
        raise ShardFault("bad_header", cause, "Restore it, or leave it out.")
    return Stream(_DTYPES[code], "its LitGPT header", _HEADER.size, tokens)


FORMAT = Format("litgpt", ".bin", "int32", "LitGPT", detect=_detect, describe=_describe, fills_files=True)
