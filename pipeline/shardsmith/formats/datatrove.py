"""datatrove and nanotron: ids in `.ds`, document ends in `.ds.index`, and the width in `.ds.metadata`."""

import re
from typing import BinaryIO

import humanize
import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Offsets
from shardsmith.formats.base import (
    INDEX_ROWS,
    LONG_SEQUENCE,
    MOST_LOSS,
    Files,
    Format,
    Guide,
    Index,
    NewFile,
    Output,
    ShardFault,
    ShardSpec,
    Stream,
    bad_index,
)
from shardsmith.formats.flat import FlatWriter

_METADATA = ".ds.metadata"
_METADATA_BYTES = 1 << 13
_DTYPES = {"2": "uint16", "4": "uint32"}


class _DatatroveWriter(FlatWriter):
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        super().__init__(new_file, spec, ".ds", ".ds.loss")
        self._ends: BinaryIO | None = None

    def index(self, rows: pa.Table, offsets: Offsets) -> None:
        if self._ends is None:
            self._ends = self.new_file(".ds.index")
        self._ends.write(offsets[1:].data)

    def finish(self) -> None:
        self.new_file(_METADATA).write(_metadata(self.spec, self.tokens))


def _tokenizer_name(spec: ShardSpec) -> str:
    """nanotron hands this name to AutoTokenizer, and allows one `|` in its line."""
    name = re.sub(r"^([\w./-]+)@[^/]*$", r"\1", spec.tokenizer.removesuffix("/tokenizer.json"))
    return re.sub(r"[|\r\n]", "_", name)


def _metadata(spec: ShardSpec, tokens: int) -> bytes:
    width = np.dtype(spec.recipe.dtype).itemsize
    return f"{_tokenizer_name(spec)}|{width}\n{tokens}\n{humanize.metric(tokens, unit='T')}".encode(errors="replace")


def _describe(files: Files) -> Stream:
    if "metadata" not in files:
        return Stream()
    file = files["metadata"]
    first, count, *_ = [*file.head(_METADATA_BYTES).decode("utf-8-sig", "replace").splitlines(), "", ""]
    name, bar, width = first.strip().rpartition("|")
    if not re.fullmatch("[0-9]{1,19}", count.strip()) or (bar and width not in _DTYPES):
        cause = f"{file.name} does not hold TOKENIZER|BYTES_PER_TOKEN, and a token count on its second line"
        raise ShardFault("bad_metadata", cause, "Correct or remove it.")
    # Early versions wrote no width.
    return Stream(_DTYPES.get(width) if bar else None, file.name, tokens=int(count), tokenizer=name or width)


def _index(files: Files, stream: Stream, document: int, token: int) -> Index:
    index = files["index"]
    count, rest = divmod(index.size, 8)
    if rest:
        raise bad_index(f"{index.name} has {index.size:,} bytes, which is not a whole number of 8-byte entries")
    for start in range(document, count, INDEX_ROWS):
        yield pa.record_batch({"end": index.array("<i8", 8 * start, min(INDEX_ROWS, count - start))})


def _guide(output: Output) -> Guide:
    usage = (
        f"Give nanotron, or datatrove's `DatatroveFolderDataset`, the folder `{output.train_folder}`, with a "
        f"`token_size` of {np.dtype(output.spec.recipe.dtype).itemsize}. nanotron's `tokenizer_name_or_path` must be "
        f"exactly the name before the `|` in the `{_METADATA}` files."
    )
    if not output.spec.recipe.packing:
        return Guide(usage, needs_pack="nanotron reads the shards in order, and these are not shuffled.")
    if len(output.train_sizes) > 1 and (lost := output.share_in_tails(LONG_SEQUENCE + 1)) > MOST_LOSS:
        cause = f"nanotron drops the end of each shard: {lost:.1%} of the tokens, in sequences of {LONG_SEQUENCE:,}."
        return Guide(usage, needs_pack=cause)
    return Guide(usage)


FORMAT = Format(
    "datatrove",
    ".ds",
    "uint32",
    "nanotron",
    side_files=lambda name: {f"{name}.index": "index", f"{name}.loss": "mask", f"{name}.metadata": "metadata"},
    side_suffixes=(".ds.index", ".ds.loss"),
    describe=_describe,
    index=_index,
    shuffles_chunks=True,
    writer=_DatatroveWriter,
    holds_mask=True,
    tokenizer_files={_METADATA: _metadata},
    guide=_guide,
    # datatrove's glob matches hidden names too.
    reads_stray=lambda path, file, is_likely: path.endswith(".ds") if "/." in path else is_likely,
)
