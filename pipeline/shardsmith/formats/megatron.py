"""Megatron-LM: ids in `.bin`, and in `.idx` a header, then lengths, byte pointers and document bounds."""

import re
import struct
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Ids, Offsets, offsets_of
from shardsmith.formats import megatron_blend
from shardsmith.formats.base import (
    INDEX_ROWS,
    File,
    Files,
    Format,
    Index,
    NewFile,
    ShardFault,
    ShardSpec,
    Stream,
    bad_index,
    wrong_width,
)
from shardsmith.formats.flat import FlatWriter

_LABELS = "_label_document.bin"
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_SPOOLED_BYTES = 8 << 20
_SEQUENCES_AT_ONCE = 1 << 22
# Megatron keeps its sample indices beside and below the shards, as `.npy` files.
_CACHE = r"_indexmap_[^/]*\.npy$|Dataset_indices/|Dataset-(\w+-)?\w+_index\.npy$"


class _MegatronWriter(FlatWriter):
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        super().__init__(new_file, spec, ".bin")
        # The index starts with the number of rows, so their lengths wait in a temporary file.
        self._lengths = self.side_writers.enter_context(SpooledTemporaryFile(_SPOOLED_BYTES))  # noqa: SIM115

    def index(self, rows: pa.Table, offsets: Offsets) -> None:
        self._lengths.write(rows["tokens"].cast(pa.int32()).to_numpy().data)

    def finish(self) -> None:
        dtype = np.dtype(self.spec.recipe.dtype)
        index = self.new_file(".idx")
        index.write(_HEADER.pack(_MAGIC, 1, _CODES[dtype.name], self.sequences, self.sequences + 1))
        for lengths in self._read_lengths():
            index.write(lengths.data)
        token = 0
        for lengths in self._read_lengths():
            offsets = token + offsets_of(lengths)
            index.write((offsets[:-1] * dtype.itemsize).data)
            token = int(offsets[-1])
        for start in range(0, self.sequences + 1, INDEX_ROWS):
            index.write(np.arange(start, min(start + INDEX_ROWS, self.sequences + 1), dtype="<i8").data)

    def _read_lengths(self) -> Iterator[Ids]:
        self._lengths.seek(0)
        while data := self._lengths.read(4 * INDEX_ROWS):
            yield np.frombuffer(data, "<i4")


class _Header(NamedTuple):
    dtype: str
    sequences: int
    documents: int


def _header(index: File) -> _Header:
    head = index.head(_HEADER.size)
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise bad_index(f"{index.name} does not start with a whole Megatron header")
    _, version, code, sequences, bounds = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise bad_index(f"{index.name} has version {version} and type code {code}, not version 1 with integer ids")
    size = _HEADER.size + 12 * sequences + 8 * bounds
    # Multimodal data has one more byte for each sequence.
    if index.size not in (size, size + sequences) or not bounds:
        raise bad_index(
            f"{index.name} has {index.size:,} bytes, but the {sequences:,} sequences and "
            f"{bounds:,} document bounds that its header counts take {size:,}"
        )
    return _Header(_DTYPES[code], sequences, bounds - 1)


def _side_files(name: str) -> dict[str, str]:
    stem = name.removesuffix(".bin")
    names = {f"{stem}.idx": "index"}
    if stem.endswith("_document") and not name.endswith(_LABELS):
        # GPT-NeoX names the labels of X_text_document X_label_document, or X_text_label_document.
        for prefix in stem.removesuffix("_document"), stem.removesuffix("_text_document"):
            if prefix != stem:
                names |= {prefix + _LABELS: "mask", prefix + _LABELS.replace(".bin", ".idx"): "label_index"}
    return names


def check_files(files: Files, ignore_index: bool) -> str | None:
    """Check a `.bin` that has an index, or is named as if it had. Return the type of its labels, if it has any."""
    name = files["data"].name
    if name.endswith(_LABELS):
        cause = "it is named like a GPT-NeoX label shard, and the shard of its tokens is not among the inputs"
        raise ShardFault("label_shard", cause, "List that shard too. If this one holds text, rename it.")
    if "label_index" in files or "mask" in files:
        return _check_labels(files)
    if "index" not in files and not ignore_index and name.endswith(("_document.bin", "_sentence.bin")):
        raise bad_index("it is named like a Megatron shard, but has no .idx")
    return None


def _check_labels(files: Files) -> str:
    """Check that a GPT-NeoX label shard has the documents of its token shard. Return the type of its labels."""
    labels, index = files.get("mask"), files.get("label_index")
    remedy = "Restore the label shard. If it holds no labels of this shard, move it to another folder."
    if labels is None or index is None or "index" not in files:
        raise ShardFault("bad_mask", "its GPT-NeoX label shard lacks a .bin or an .idx", remedy)
    own, theirs = _header(files["index"]), _header(index)
    if own[1:] != theirs[1:]:
        cause = f"{labels.name} holds labels for {theirs.documents:,} documents, not for its {own.documents:,}"
        raise ShardFault("bad_mask", cause, remedy)
    return theirs.dtype


def _describe(files: Files) -> Stream:
    return Stream(_header(files["index"]).dtype, files["index"].name) if "index" in files else Stream()


def _index(files: Files, stream: Stream, document: int, token: int) -> Index:
    index = files["index"]
    header = _header(index)
    pointers_at = _HEADER.size + 4 * header.sequences
    bounds_at = pointers_at + 8 * header.sequences
    outer = [int(index.array("<i8", bounds_at + 8 * at, 1)[0]) for at in (0, header.documents)]
    if outer != [0, header.sequences]:
        raise bad_index(f"the documents of {index.name} span sequences {outer}, not [0, {header.sequences}]")
    widths = [np.dtype(dtype).itemsize for dtype in (header.dtype, stream.dtype or header.dtype)]
    while document < header.documents:
        bounds = index.array("<i8", bounds_at + 8 * document, min(INDEX_ROWS, header.documents - document) + 1)
        if len(wrong := np.flatnonzero((bounds[1:] < bounds[:-1]) | (bounds[1:] > header.sequences))):
            raise bad_index(f"the document bounds of {index.name} are out of order", document + int(wrong[0]))
        first = int(bounds[0])
        bounds = bounds[: bounds.searchsorted(first + _SEQUENCES_AT_ONCE, "right")] - first
        if len(bounds) < 2:
            raise bad_index(f"a document of {index.name} has over {_SEQUENCES_AT_ONCE:,} sequences", document)
        lengths = index.array("<i4", _HEADER.size + 4 * first, int(bounds[-1]))
        pointers = index.array("<i8", pointers_at + 8 * first, len(lengths))
        starts = token + offsets_of(lengths)
        if lengths.min(initial=0) < 0 or not any(np.array_equal(pointers, starts[:-1] * width) for width in widths):
            raise _explain(index, lengths, pointers, starts[:-1], widths[0], bounds, document)
        yield pa.record_batch({"end": starts[bounds[1:]]})
        document, token = document + len(bounds) - 1, int(starts[-1])


def _explain(
    index: File, lengths: Offsets, pointers: Offsets, starts: Offsets, width: int, bounds: Offsets, first: int
) -> ShardFault:
    for dtype in "uint16", "int32", "int64":
        if lengths.min() >= 0 and np.array_equal(pointers, starts * np.dtype(dtype).itemsize):
            return wrong_width(f"{index.name} declares {8 * width}-bit ids, but its pointers step otherwise", dtype)
    at = int(((lengths < 0) | (pointers != starts * width)).argmax())
    document = first + int(bounds.searchsorted(at, "right")) - 1
    expected, stored = int(starts[at]) * width, int(pointers[at])
    if lengths[at] < 0:
        return bad_index(f"{index.name} gives a sequence the length {lengths[at]:,}", document)
    cause = f"{index.name} points at byte {stored:,} where its lengths add up to byte {expected:,}"
    if expected >= 1 << 31 and (expected - stored) % (1 << 32) == 0:
        cause += ": its pointers overflowed past 2^31, as they were summed in 32 bits"
    elif stored - expected == width:
        cause += ": its lengths leave out one token, most likely the EOS"
    return bad_index(cause, document)


def _reads_stray(path: str, file: File, is_likely: bool) -> bool:
    return is_likely and not ("/." in path or path.endswith(".npy") or re.search(_CACHE, path))


FORMAT = Format(
    "megatron",
    ".bin",
    "int32",
    "Megatron",
    detect=lambda files: "index" in files and files["index"].name.endswith(".idx"),
    side_files=_side_files,
    side_suffixes=(".idx",),
    named_by_prefix=True,
    check_files=check_files,
    describe=_describe,
    index=_index,
    writer=_MegatronWriter,
    guide=megatron_blend.make_guide,
    trainer_files=(megatron_blend.BLEND, megatron_blend.SPLIT_BLEND, megatron_blend.PHASE_BLENDS),
    check_guide=megatron_blend.check_blends,
    reads_stray=_reads_stray,
    cache_pattern=_CACHE,
    mixes_widths=True,
)
