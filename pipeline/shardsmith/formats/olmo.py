"""OLMo and Dolma: ids in a `.npy` that has no NumPy header, and one line for each document in `.csv.gz`."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from shardsmith.core.batch import Offsets
from shardsmith.core.columns import PROVENANCE
from shardsmith.formats.base import (
    LONG_SEQUENCE,
    MOST_LOSS,
    Files,
    Format,
    Guide,
    Index,
    NewFile,
    Output,
    ShardSpec,
    Stream,
    bad_index,
)
from shardsmith.formats.flat import FlatWriter
from shardsmith.formats.nanogpt import describe_saved_array

# Not `.npy`, or a trainer's glob would take the mask for tokens.
_MASK = ".mask"
_BLOCK_BYTES = 1 << 20


class _OlmoWriter(FlatWriter):
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        super().__init__(new_file, spec, ".npy", _MASK)
        self._lines: gzip.GzipFile | None = None

    def index(self, rows: pa.Table, offsets: Offsets) -> None:
        if self.spec.recipe.seq_len:
            # A line stands for a packed row, and names its first piece.
            rows = pa.table(
                {name: pc.list_element(rows[name], 0) for name in rows.schema.names if name in PROVENANCE.names}
            )
        ids = rows["id"] if self.spec.has_id else pa.nulls(len(rows), pa.string())
        columns = [offsets[:-1], offsets[1:], _inert(ids), _inert(rows["source"]), pc.add(rows["row"], 1)]
        if self._lines is None:
            # With no name and no time in its header, the file is repeatable.
            self._lines = self.side_writers.enter_context(gzip.GzipFile("", "wb", 1, self.new_file(".csv.gz"), 0))
        options = csv.WriteOptions(include_header=False, batch_size=1 << 14)
        csv.write_csv(pa.table(columns, ["start", "end", "id", "src", "loc"]), self._lines, options)


def _inert(texts: pa.Array) -> pa.Array:
    """OLMo-core reads the file line by line, and a spreadsheet would run a field that starts like a formula."""
    texts = pc.replace_substring_regex(texts, r"[\x00-\x1f]", " ")
    return pc.replace_substring_regex(texts, r"^([=+@-])", r"'\1")


def _side_files(name: str) -> dict[str, str]:
    stem = name.removesuffix(".npy")
    names = {f"{stem}.csv.gz": "index", stem + _MASK: "mask"}
    for part in "token_ids_part", "token_ids":
        if part in name:
            names[name.replace(part, "labels_mask")] = "mask"
    return names


def _index(files: Files, stream: Stream, document: int, token: int) -> Index:
    index = files["index"]
    kinds = {"f0": pa.int64(), "f1": pa.int64(), "f2": pa.binary()}
    with index.location.open(index.size, _BLOCK_BYTES) as file:
        try:
            for lines in csv.open_csv(
                pa.CompressedInputStream(file, "gzip"),
                csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, autogenerate_column_names=True),
                csv.ParseOptions(newlines_in_values=True),
                csv.ConvertOptions(column_types=kinds, include_columns=list(kinds), include_missing_columns=True),
            ):
                starts, ends = (lines[name].fill_null(-1).to_numpy() for name in ("f0", "f1"))
                if len(wrong := np.flatnonzero(starts != (before := np.append(token, ends[:-1])))):
                    at = int(wrong[0])
                    cause = f"{index.name} starts a document at token {starts[at]:,}, not at {before[at]:,}"
                    gap = (
                        ": its lengths leave out one token, most likely the EOS" if starts[at] == before[at] + 1 else ""
                    )
                    raise bad_index(cause + gap, document + at)
                if len(lines):
                    yield pa.record_batch({"end": ends, "id": lines["f2"]})
                    document, token = document + len(lines), int(ends[-1])
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # Dolma leaves an empty pair of files when a writer got no documents.
            if "Empty CSV file" not in str(error):
                cause = " ".join(str(error).split())[:120]
                raise bad_index(f"{index.name} is not a whole gzipped CSV of start,end,... ({cause})") from None


def _guide(output: Output) -> Guide:
    paths = f"{output.train_folder}/*.npy"
    usage = f"Give OLMo-core the paths `{paths}` with this dtype; a `{_MASK}` beside one is its label mask."
    if output.spec.recipe.seq_len:
        return Guide(usage, packed_usage="Use that as the sequence length. Only the label masks hide the padding.")
    if (lost := output.share_in_tails(LONG_SEQUENCE)) <= MOST_LOSS:
        return Guide(usage)
    cause = f"OLMo-core drops the end of each shard: {lost:.1%} of the tokens, in sequences of {LONG_SEQUENCE:,}."
    # In a small corpus, the end of even one shard is too much to lose, so the rows must be padded.
    is_small = sum(output.train_sizes) * MOST_LOSS < LONG_SEQUENCE
    return Guide(usage, needs_pack=cause, pack_flags=f"--seq-len {LONG_SEQUENCE}" if is_small else "")


FORMAT = Format(
    "olmo",
    ".npy",
    "uint32",
    "OLMo",
    side_files=_side_files,
    side_suffixes=(".csv.gz",),
    describe=describe_saved_array,
    index=_index,
    index_is_seekable=False,
    writer=_OlmoWriter,
    holds_mask=True,
    holds_rows=True,
    guide=_guide,
    reads_stray=lambda path, file, is_likely: "/." not in path and (is_likely or path.endswith(_MASK)),
    scans_for_eos=True,
)
