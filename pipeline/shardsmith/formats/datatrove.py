"""datatrove and nanotron: ids in `.ds`, document ends in `.ds.index`, and the width in `.ds.metadata`."""

import re

import humanize
import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Offsets
from shardsmith.formats.base import (
    INDEX_ROWS,
    Files,
    Format,
    Guide,
    Index,
    NewFile,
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

    def finish(self, rows: pa.Table, lengths: Offsets) -> None:
        self.new_file(".ds.index").write(np.cumsum(lengths, dtype="<u8").data)
        self.new_file(_METADATA).write(_metadata(self.spec, int(lengths.sum())))


def _metadata(spec: ShardSpec, tokens: int) -> bytes:
    # nanotron hands this name to AutoTokenizer, and allows one `|` in the line.
    name = re.sub(r"^([\w./-]+)@[^/]*$", r"\1", spec.tokenizer.removesuffix("/tokenizer.json"))
    name = re.sub(r"[|\r\n]", "_", name)
    width = np.dtype(spec.recipe.dtype).itemsize
    return f"{name}|{width}\n{tokens}\n{humanize.metric(tokens, unit='T')}".encode(errors="replace")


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
    guide=lambda output: Guide(
        f"Give nanotron, or datatrove's `DatatroveFolderDataset`, the folder `{output.train_folder}`."
    ),
    # datatrove's glob matches hidden names too.
    reads_stray=lambda path, file, is_likely: path.endswith(".ds") if "/." in path else is_likely,
)
