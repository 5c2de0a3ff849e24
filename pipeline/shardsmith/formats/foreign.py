"""Recognize files that are not plain ids, so that they are never read as such.

A file with no known header and no index could be anything. It is taken for ids only if it has no signature of another
format, and if neither end has the structure of a header.
"""

import re
from collections.abc import Iterable

import numpy as np

from shardsmith.core.batch import Ids
from shardsmith.core.errors import ConfigError
from shardsmith.formats.base import ShardFault
from shardsmith.storage import Location

_EXPORT = "and save the ids as a Parquet column named input_ids."
_UNPACK = "Unpack it first."
# A pattern for a file's first bytes, what the file is then, and the remedy.
_SIGNATURES = [
    (rb"PK\x03\x04", "a zip archive, as `torch.save` and `np.savez` write", f"Load it, {_EXPORT}"),
    (
        rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\nl\xfc|\x80[\x02\x03](c[a-z_]{4}|[\]}]q\0)",
        "a Python pickle",
        f"Load it if you trust it, {_EXPORT}",
    ),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file", f"If it holds ids and not weights, load it, {_EXPORT}"),
    (rb"GGUF", "a GGUF model", "Leave it out."),
    (rb"\x89HDF\r\n", "an HDF5 file", f"Read it with `h5py`, {_EXPORT}"),
    (rb"SQLite format 3", "an SQLite database", f"Query it, {_EXPORT}"),
    (rb"PAR1", "a Parquet file", "Rename it to end in .parquet."),
    (rb"ARROW1", "an Arrow file", "Rename it to end in .arrow."),
    (rb"MMIDIDX|TNTIDX", "the index of a Megatron or fairseq shard", "Rename it to end in .idx, or leave it out."),
    (rb"LITPKDS", "a LitGPT shard", "Rename it to end in .bin."),
    (rb".{257}ustar[\0 ]", "a tar archive, such as a WebDataset shard", f"Read its members, {_EXPORT}"),
    (rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\2\4]", "compressed with gzip", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    (rb"BZh\d1AY&SY", "compressed with bzip2", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
]
_MDS = "a shard of MosaicML Streaming (MDS)", "Read it with `streaming`, and save its rows as Parquet."
_MDS_NAME = re.compile(r"\.mds(\.\w+)?$")
_BY_NAME = {
    _MDS_NAME.pattern: _MDS,
    r"\.tar(\.\w+)?$|\.tgz$": ("a tar archive, such as a WebDataset shard", f"Read its members, {_EXPORT}"),
    r"\.safetensors$": ("a safetensors file", f"If it holds ids and not weights, load it, {_EXPORT}"),
    r"\.(pt|pth)$": ("a PyTorch file", f"If it holds ids and not weights, load it, {_EXPORT}"),
    r"\.npz$": ("a NumPy archive", "Save each array of ids with `np.save`."),
    r"\.(h5|hdf5)$": ("an HDF5 file", f"Read it with `h5py`, {_EXPORT}"),
    r"\.tfrecords?(-\d+-of-\d+)?$": ("a TFRecord file", f"Read it with TensorFlow, {_EXPORT}"),
    r"\.array_record(-\d+-of-\d+)?$": ("an ArrayRecord file", f"Read it with `array_record`, {_EXPORT}"),
}
_ANY_NAME = re.compile("|".join(_BY_NAME))
_MAGIC_WORD = re.compile(rb"[A-Z][A-Z0-9_]{3}|[A-Za-z][a-z_]{6}")
# Text or JSON may follow a few numbers.
_TEXT = re.compile(rb'\{\s*"[\w ]+"\s*:|[\w ,:=\n]{24}|\A[\w #,.:=/-]{9,}\r?\n')
_TEXT_BYTES = 64
_FIELD_BYTES = 32
_SMALL_FIELD = 32
_LARGEST_WIDTH = 8
_FEWEST_COUNTED = 512
_TABLE_ENTRIES = 4
_FEWEST_RECORDS = 3
_ENOUGH_RECORDS = 8


def refuse_by_name(root: Location, paths: Iterable[str], of_tokens: bool) -> None:
    """Raise if the name of a file shows a format that cannot be read. Of those, only MDS is used for text too."""
    names = _ANY_NAME if of_tokens else _MDS_NAME
    if path := next(filter(names.search, paths), None):
        what, remedy = next(words for pattern, words in _BY_NAME.items() if re.search(pattern, path))
        raise ConfigError(f"{root.at(path)} is {what}, which shardsmith does not read. {remedy}")


def refuse_other_format(head: bytes) -> None:
    """Raise if a token file starts with the signature of another format."""
    for pattern, what, remedy in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            raise ShardFault("other_format", f"it is {what}, not plain ids", remedy)
    # MDS has a count, that many offsets and one more, and then a JSON description of its columns.
    if head[4 * (int.from_bytes(head[:4], "little") + 2) :].startswith(b'{"column_'):
        raise ShardFault("other_format", f"it is {_MDS[0]}, not plain ids", _MDS[1])


def unknown_header(evidence: str) -> ShardFault:
    return ShardFault(
        "unknown_header",
        f"it has no index and no known header, but {evidence}, so it seems to start with a header of another kind",
        "Give the size of that header with --header-bytes N, or --header-bytes 0 if the file holds only ids.",
    )


def unknown_footer(evidence: str, end: int) -> ShardFault:
    return ShardFault(
        "unknown_footer",
        f"it has no index, and what follows its last EOS seems to be no document: {evidence}",
        f"Cut a copy of it to {end} bytes (`truncate -s {end}`), or add --header-bytes 0 if the file holds only ids.",
    )


def refuse_records(ids: Ids, whole: bool, delimiters: tuple[int | None, int]) -> None:
    """Raise if each document follows a number that gives its length. `whole` says that the file ends with `ids`."""
    data, width = ids.tobytes(), ids.itemsize
    for field in range(width, 9, width):
        for unit in width, 1:
            if _is_chain(data, field, unit, width, whole, delimiters):
                raise ShardFault(
                    "other_format",
                    f"it is a series of records that each start with their length in {field} bytes, not plain ids",
                    f"Read the records, {_EXPORT} If the file holds only ids, add --header-bytes 0.",
                )


def _is_chain(data: bytes, field: int, unit: int, width: int, whole: bool, delimiters: tuple[int | None, int]) -> bool:
    """Follow the lengths from the first byte. Each record must start with BOS or end with EOS."""
    start = records = 0
    while start + field <= len(data) and records < _ENOUGH_RECORDS:
        first = start + field
        start = first + unit * int.from_bytes(data[start:first], "little")
        if start > len(data):
            return not whole and records >= _FEWEST_RECORDS
        opener, closer = (int.from_bytes(data[at : at + width], "little") for at in (first, start - width))
        if start % width or start < first + 2 * width or (opener != delimiters[0] and closer != delimiters[1]):
            return False
        records += 1
    return records >= _FEWEST_RECORDS


def find_structure(data: bytes, ids: Ids, size: int, lengths: Ids) -> str | None:
    """Say what shows that these bytes are a header or a footer, if anything does.

    `ids` is the same data in the file's type, `size` is the size of the file, and `lengths` are those of some
    consecutive documents in it.
    """
    found = _MAGIC_WORD.match(data) or _TEXT.search(data[:_TEXT_BYTES])
    if found and ids[0] != ids[1] and not _may_be_ids(found[0]):
        return f"the bytes spell {found[0].decode()!r}"
    if ids.itemsize == 2:
        fields = np.frombuffer(data[:_FIELD_BYTES].ljust(_FIELD_BYTES, b"\xff"), "<u4")[:4]
        pairs = np.sort([fields[:-1], fields[1:]], axis=0)
        if ((pairs[0] < _SMALL_FIELD) & (pairs[1] < 1 << 16)).any():
            return "the bytes read as small 32-bit numbers"
    if _holds_size(data, size, ids.itemsize):
        return "one of the first numbers is the size of the data"
    if _holds_table(data, lengths, ids.itemsize):
        return "a table lists the places of the documents"
    return None


def _may_be_ids(text: bytes) -> bool:
    """Return whether printable bytes may be ids: a run of one or two ids, or Mistral's single characters."""
    return len(set(text)) <= len(text) // 5 or max(min(text[::2]), min(text[1::2])) >= ord("p")


def _holds_size(data: bytes, size: int, width: int) -> bool:
    """Whether one of the first fields counts the ids or the bytes that follow a header."""
    if size < _FEWEST_COUNTED * width:
        return False
    for field in 4, 8:
        for end in range(field, min(len(data), _FIELD_BYTES) + 1, 4):
            value = int.from_bytes(data[end - field : end], "little")
            if end <= 16 and size - end == width * int.from_bytes(data[end - field : end], "big"):
                return True
            if field > width:
                # The field's upper half is 0, which is rare among ids, so the header may have any usual size.
                headers = {0, end, *range(end, 65, 4), 128, 256, 512, 1024, 4096}
            elif end <= 16:
                # Any id could be that number, so only a version or a width may stand between it and the ids.
                headers = {end}
                for start in range(end, _FIELD_BYTES, 4):
                    if int.from_bytes(data[start : start + 4], "little") > _LARGEST_WIDTH:
                        break
                    headers.add(start + 4)
            else:
                continue
            if size - value * width in headers or (field > width and size - value in headers):
                return True
    return False


def _holds_table(data: bytes, lengths: Ids, width: int) -> bool:
    """Whether the data lists these lengths, or offsets that are so far apart, in ids or in bytes."""
    wanted = lengths[:_TABLE_ENTRIES].astype(np.int64)
    if len(set(wanted.tolist())) < 2 or len(wanted) < _TABLE_ENTRIES - 1:
        return False
    for dtype in "<u2", "<u4", "<u8":
        numbers = np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize).astype(np.int64)
        for values in numbers, np.diff(numbers):
            if any(_contains(values, wanted * unit) for unit in (1, width)):
                return True
    return False


def _contains(values: Ids, wanted: Ids) -> bool:
    return wanted.tobytes() in values.tobytes()
