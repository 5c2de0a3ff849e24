"""Open a binary token shard: settle the width of its ids, check its index against its data, and divide it."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Ids
from shardsmith.core.columns import IGNORED_LABEL
from shardsmith.formats import FORMATS, foreign, format_of, provenance
from shardsmith.formats.base import BY_EOS, INDEX_ROWS, Files, Format, Index, ShardFault, Stream, bad_index, wrong_width
from shardsmith.sources.layout import Part, ReadOptions
from shardsmith.sources.shards.edges import Edges, Flat, find_edges

_SAMPLE_BYTES = 1 << 17
# Read as pairs, 16-bit ids of real text are far above any vocabulary.
_LARGE_VOCABULARY = 1 << 18
# A few added tokens past 65,535 may well be unused.
_BEYOND_16_BITS = (1 << 16) + 1024
_LOWEST_FILLER = -100
_ENOUGH_IDS = 256
_FEWEST_LABELS = 8
_TINY_BYTES = 16


@dataclass(frozen=True)
class Binary:
    """What probing found out about a flat shard."""

    format: str
    stream: Stream
    dtype: str
    tokens: int
    indexed: bool
    edges: Edges = field(default_factory=Edges)
    """What the ends of a file without an index show."""
    label_dtype: str | None = None
    """The type of the labels, if the loss mask is a GPT-NeoX label shard."""

    @property
    def may_be_chunked(self) -> bool:
        return self.indexed and FORMATS[self.format].shuffles_chunks


def index_of(files: Files, shard: Binary, document: int, token: int) -> Index:
    if shard.stream.has_index and (read := FORMATS[shard.format].index):
        yield from read(files, replace(shard.stream, dtype=shard.dtype), document, token)
    elif "index" in files and (read := FORMATS[shard.format].index):
        yield from read(files, shard.stream, document, token)
    elif length := shard.stream.row_length:
        for start in range(token, shard.tokens, INDEX_ROWS * length):
            stop = min(start + INDEX_ROWS * length, shard.tokens)
            yield pa.record_batch({"end": np.arange(start, stop, length) + length})
    else:
        for start in range(document, provenance.count(files["provenance"]), 2 * INDEX_ROWS):
            ends = token + np.cumsum(provenance.read(files["provenance"], start, 2 * INDEX_ROWS)["tokens"].to_numpy())
            yield pa.record_batch({"end": ends})
            token = int(ends[-1])


def probe(files: Files, options: ReadOptions) -> tuple[Binary, list[Part]]:
    assert options.tokens
    data, kind, given = files["data"], format_of(files), options.tokens.input_dtype
    label_dtype = kind.check_files(files, options.tokens.ignore_index)
    if options.tokens.ignore_index:
        files = {role: file for role, file in files.items() if role not in ("index", "metadata", "provenance")}
    stream = kind.describe(files)
    has_index = "index" in files or "provenance" in files
    if not (has_index or stream.start) and (header := options.tokens.header_bytes):
        if header > data.size:
            raise ShardFault("bad_header", f"it has only {data.size:,} bytes", "Check --header-bytes.")
        stream = replace(stream, start=header)
    if given:
        stream = replace(stream, dtype=given, declared_in="--input-dtype")
    payload = data.size - stream.start
    sample = data.array(np.uint8, stream.start, min(payload, _SAMPLE_BYTES))
    if not (has_index or stream.start):
        foreign.refuse_other_format(sample.tobytes())
    likely = _likely_dtype(sample, payload, kind, options.size)
    dtype = stream.dtype or likely
    indexed = has_index or bool(stream.row_length) or (stream.has_index and not options.tokens.ignore_index)
    shard = Binary(kind.name, stream, dtype, payload // np.dtype(dtype).itemsize, indexed, label_dtype=label_dtype)

    parts = _divide(files, shard, options) if indexed else [Part(payload, tokens=shard.tokens)]
    counted = sum(part.tokens for part in parts) if indexed else stream.tokens
    if counted and not options.tokens.ignore_index:
        dtype = stream.dtype or _dtype_of(payload / counted, kind, options.size) or likely
    shard = replace(shard, dtype=dtype, tokens=payload // np.dtype(dtype).itemsize)
    _check_width(sample, shard, likely, options)
    rows = sum(part.rows or 0 for part in parts) if indexed else None
    _check_size(files, shard, payload, None if options.tokens.ignore_index else counted, rows)
    if np.dtype(dtype).itemsize <= 2 and options.size > _BEYOND_16_BITS and shard.tokens and not given:
        cause = (
            f"its ids are 16-bit, but the tokenizer's go up to {options.size - 1:,}, so high ones have wrapped around"
        )
        remedy = "Check -t. If it is right, tokenize the text again; or add --input-dtype uint16 if none was so high."
        raise ShardFault("wrong_width", cause, remedy)
    if options.tokens.input_pad_id is None:
        _refuse_labels(_as(sample, dtype), options)
    if "labelled" in files:
        cause = f"its name and its size suggest that it holds the labels of {files['labelled'].name}"
        raise ShardFault("label_shard", cause, "Leave it out. If it holds text, rename it.")
    if not indexed:
        flat = Flat(files, kind, stream.start, shard.tokens, _as(sample, dtype))
        shard = replace(shard, edges=find_edges(flat, options))
        if (grid := shard.edges.grid) and (options.tokens.windows or options.tokens.truncated_at == grid.length):
            shard = replace(shard, stream=replace(stream, row_length=grid.length), indexed=True, edges=Edges())
            parts = _divide(files, shard, options)
    return shard, [replace(part, size=part.tokens * np.dtype(dtype).itemsize) for part in parts]


def _refuse_labels(ids: Ids, options: ReadOptions) -> None:
    """Refuse a file of labels, which shows in its runs of -100. Its other rows would pass for documents."""
    ignored = np.array(IGNORED_LABEL).astype(ids.dtype)
    if ids.itemsize > 1 and not 0 <= int(ignored) < options.size and np.count_nonzero(ids == ignored) >= _FEWEST_LABELS:
        raise ShardFault(
            "label_shard",
            f"it holds runs of {IGNORED_LABEL}, so it seems to be the labels of another shard",
            f"Leave it out, or name the pair X_text_document and X_label_document, as GPT-NeoX does. If that value is "
            f"padding, add --input-pad-id {int(ignored)}.",
        )


def _dtype_of(width: float, kind: Format, size: int = _LARGE_VOCABULARY) -> str | None:
    return {1.0: "uint8" if size <= 256 else None, 2.0: "uint16", 4.0: kind.wide, 8.0: "int64"}.get(width)


def _as(sample: Ids, dtype: str) -> Ids:
    return sample[: len(sample) - len(sample) % np.dtype(dtype).itemsize].view(dtype)


def _likely_dtype(sample: Ids, payload: int, kind: Format, size: int) -> str:
    """Find the widest type in which the bytes look like ids. In one that is too narrow, every other id is 0 or 1."""
    for dtype, half in ("int64", "int32"), ("int32", "int16"):
        words = _as(sample, dtype)
        # A few small ids fit in every width, so the size of the file decides.
        if payload < _TINY_BYTES and payload % words.itemsize:
            continue
        low, high = words.view(half).reshape(-1, 2).T
        fits = (words >= _LOWEST_FILLER) & (words < max(size, _LARGE_VOCABULARY))
        # A run of a small id, such as padding, fits in every width.
        fits = fits[(low != high) | ~fits]
        if len(fits) and fits.mean() >= 0.75:
            return "int64" if dtype == "int64" else kind.wide
    return "uint16"


def _check_width(sample: Ids, shard: Binary, likely: str, options: ReadOptions) -> None:
    ids, other = _as(sample, shard.dtype), _as(sample, likely)
    if ids.itemsize in (1, other.itemsize) or not (len(other) >= _ENOUGH_IDS or options.eos in other):
        return
    declared = f"its ids are {8 * ids.itemsize}-bit according to {shard.stream.declared_in or 'its index'}"
    if ids.itemsize < other.itemsize:
        raise wrong_width(f"{declared}, but then every other one is 0 or close to it", likely)
    if not len(ids) or np.mean((ids < 0) | (ids >= options.size)) > 0.5:
        raise wrong_width(f"{declared}, but then most are far outside the vocabulary", likely)


def _divide(files: Files, shard: Binary, options: ReadOptions) -> list[Part]:
    """Go through the whole index, a piece at a time, and cut it into parts with about as many tokens."""
    # A token stands for about four bytes of text.
    count = max(round(4 * shard.tokens / options.part_bytes), 1) if FORMATS[shard.format].index_is_seekable else 1
    step = shard.tokens // count + 1
    cuts = {0: 0}
    rows = token = 0
    for entries in index_of(files, shard, 0, 0):
        ends = np.append(token, entries["end"].to_numpy())
        if len(wrong := np.flatnonzero(ends[1:] < ends[:-1])):
            at = int(wrong[0])
            raise bad_index(f"its index has a document from token {ends[at]:,} to {ends[at + 1]:,}", rows + at)
        if token // step != (last := int(ends[-1])) // step and last <= shard.tokens:
            cuts |= {rows + at + 1: int(ends[at + 1]) for at in np.flatnonzero(np.diff(ends // step)).tolist()}
        rows, token = rows + len(entries), last
    firsts = [(row, start) for row, start in cuts.items() if row < rows or not row]
    return [
        Part(0, row, next_row - row, first_token=start, tokens=end - start)
        for (row, start), (next_row, end) in zip(firsts, [*firsts[1:], (rows, token)], strict=True)
    ]


def _check_size(files: Files, shard: Binary, payload: int, counted: int | None, rows: int | None) -> None:
    width, stream = np.dtype(shard.dtype).itemsize, shard.stream
    if counted is not None and payload != counted * width:
        cause = f"{'its index' if rows is not None else stream.declared_in} counts {counted:,} ids of {8 * width} bits"
        if counted and (dtype := _dtype_of(payload / counted, FORMATS[shard.format])):
            raise wrong_width(f"{cause}, but they take {payload:,} bytes", dtype)
        cause += f", but the data holds {shard.tokens:,}"
        if rows and shard.tokens - counted == rows:
            raise bad_index(f"{cause}, one more for each document: the lengths leave out the EOS")
        end, data = stream.start + counted * width, files["data"]
        if 0 <= counted < shard.tokens and not data.array(np.uint8, end, min(data.size - end, _SAMPLE_BYTES)).any():
            remedy = f"Its writer did not finish. Write it again, or cut it to {end} bytes (`truncate -s {end}`)."
            raise ShardFault("bad_index", f"{cause}, and zeros follow, which a trainer takes for text", remedy)
        if counted < shard.tokens or counted < 0:
            raise bad_index(cause)
        raise ShardFault("cut_short", f"{cause}: it is cut short", f"Copy or write it again. {BY_EOS}")
    if payload % width:
        cause = f"its {payload:,} bytes are not a whole number of {8 * width}-bit ids: it is cut short"
        raise ShardFault("cut_short", cause, "Copy or write it again.")
    if counted is not None and stream.tokens not in (None, shard.tokens):
        raise bad_index(f"{stream.declared_in} counts {stream.tokens:,} ids, but the data holds {shard.tokens:,}")
    each = np.dtype(shard.label_dtype or "uint8").itemsize
    if "mask" in files and files["mask"].size != shard.tokens * each:
        cause = f"{files['mask'].name} has {files['mask'].size:,} bytes for {shard.tokens:,} ids, not {each} for each"
        raise ShardFault("bad_mask", cause, "Restore it.")
    if rows is not None and "provenance" in files and provenance.count(files["provenance"]) != rows:
        raise bad_index(f"{files['provenance'].name} does not have the index's {rows:,} rows")
