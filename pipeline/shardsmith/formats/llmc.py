"""llm.c: a header of 256 32-bit integers (magic, version, token count), then the ids."""

import struct

from shardsmith.formats.base import MOST_LOSS, Files, Format, Guide, NewFile, Output, ShardFault, ShardSpec, Stream
from shardsmith.formats.flat import FlatWriter

_HEADER = struct.Struct("<3i1012x")
_KINDS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
# Its checkpoints, tokenizers and evaluation sets are `.bin` files with magic numbers from the same year.
_MAGICS = range(20240101, 20241232)
# 64 sequences of 1,024 tokens, on one process.
_BATCH_TOKENS = 1 << 16


class _LlmcWriter(FlatWriter):
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        super().__init__(new_file, spec, ".bin")
        self.data.seek(_HEADER.size)

    def finish(self) -> None:
        self.data.seek(0)
        self.data.write(_HEADER.pack(*_KINDS[self.spec.recipe.dtype], self.tokens))


def _detect(files: Files) -> bool:
    magic, version = struct.unpack("<2i", files["data"].head(8).ljust(8, b"\xff"))
    # Two 16-bit ids can spell a date too, but hardly with a small number after it.
    return any(magic == known for known, _ in _KINDS.values()) or (magic in _MAGICS and 0 < version < 16)


def _describe(files: Files) -> Stream:
    head = files["data"].head(_HEADER.size)
    if len(head) < _HEADER.size:
        raise ShardFault("bad_header", f"it ends after {len(head):,} bytes, inside its llm.c header", "Restore it.")
    magic, version, tokens = _HEADER.unpack(head)
    for dtype, kind in _KINDS.items():
        if kind == (magic, version):
            return Stream(dtype, "its llm.c header", _HEADER.size, tokens)
    cause = f"its llm.c header has magic {magic} and version {version}, which mark no file of tokens"
    raise ShardFault("bad_header", cause, "Restore it, or leave it out.")


def _guide(output: Output) -> Guide:
    sizes = output.train_sizes
    usage = (
        f"Give llm.c the pattern `{output.train_folder}/*.bin`. Its C loader takes only uint16, and the tokens of one "
        f"batch on all processes must be fewer than the {min(sizes, default=0):,} of the smallest shard."
    )
    if len(sizes) > 1 and (min(sizes) <= _BATCH_TOKENS or output.share_in_tails(_BATCH_TOKENS) > MOST_LOSS):
        cause = f"llm.c reads only whole batches, and the shards are too small for batches of {_BATCH_TOKENS:,} tokens."
        return Guide(usage, needs_pack=cause)
    return Guide(usage)


FORMAT = Format(
    "llmc",
    ".bin",
    "uint32",
    "llm.c",
    detect=_detect,
    describe=_describe,
    fills_files=True,
    eos_first=True,
    # Its header counts tokens in 31 bits.
    most_tokens=1 << 30,
    writer=_LlmcWriter,
    guide=_guide,
)
