"""Read the documents of a flat shard in batches, by its index, or else by its delimiter."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, Ids, Offsets
from shardsmith.core.columns import BEFORE_FILLER, ENDS, IGNORED_LABEL, PADDING, STARTS
from shardsmith.core.errors import DataError
from shardsmith.formats import provenance
from shardsmith.formats.base import Files, ShardFault
from shardsmith.sources.layout import Part, ReadOptions, as_text
from shardsmith.sources.shards.edges import Grid
from shardsmith.sources.shards.probing import Binary, index_of
from shardsmith.steps.tokens import describe_oversize

BATCH_TOKENS = 1 << 20
"""The tokens in a batch. With more, each batch gets fresh pages. With fewer, Python's share of the time grows."""
_LONGEST_SEARCH = 1 << 26


def read(
    files: Files, shard: Binary, part: Part, options: ReadOptions, batch_tokens: int
) -> Iterator[tuple[Batch, float]]:
    """Yield batches without `source` and `row`, each with the share of the part that has been read so far."""
    by = _by_index if shard.indexed else _by_delimiter
    for batch, token in by(files, shard, part, options, batch_tokens):
        yield batch, (token - part.first_token) / max(part.tokens, 1)


def _ids(files: Files, shard: Binary, start: int, count: int) -> Ids:
    return files["data"].array(shard.dtype, shard.stream.start + start * np.dtype(shard.dtype).itemsize, count)


def _mask(files: Files, shard: Binary, ids: Ids, start: int) -> Flags | None:
    if "mask" not in files:
        return None
    if shard.label_dtype is None:
        flags: Flags = files["mask"].array(np.uint8, start, len(ids)) != 0
        return flags
    labels = files["mask"].array(shard.label_dtype, start * np.dtype(shard.label_dtype).itemsize, len(ids))
    trained: Flags = labels != np.array(IGNORED_LABEL).astype(labels.dtype)
    if len(wrong := np.flatnonzero(trained & (labels != ids))):
        at = int(wrong[0])
        cause = f"token {start + at:,} is id {ids[at]}, but {files['mask'].name} gives it the label {labels[at]}"
        raise ShardFault("bad_mask", cause, f"Write each label as {IGNORED_LABEL} or as its own id, unshifted.")
    return trained


def _batch(files: Files, shard: Binary, rows: pa.RecordBatch, ids: Ids, start: int, ends: Offsets) -> Batch:
    batch = Batch(rows, ids, np.append(0, ends - start), _mask(files, shard, ids, start))
    if not batch.has(PADDING):
        return batch
    padding = np.minimum(rows[PADDING].to_numpy(), batch.lengths)
    return replace(batch, attention=batch.between(np.zeros_like(padding), padding))


def _by_index(files: Files, shard: Binary, part: Part, options: ReadOptions, most: int) -> Iterator[tuple[Batch, int]]:
    assert part.rows is not None
    row, stop, token = part.first_row, part.first_row + part.rows, part.first_token
    most = min(most, options.max_bytes)
    for entries in index_of(files, shard, row, token):
        entries = entries.slice(0, stop - row)
        ends = entries["end"].to_numpy()
        if len(ends) and (ends[0] < token or ends[-1] > shard.tokens):
            raise DataError("its index changed while it was read", "Run again once it is no longer being written.")
        if "provenance" in files and len(ends):
            own = provenance.read(files["provenance"], row, len(ends)).drop_columns(["tokens"])
            columns = {name: own[name].combine_chunks() for name in own.schema.names}
            entries = pa.record_batch(columns | {"end": ends})
        elif "id" in entries.schema.names:
            named = entries["id"].null_count < len(entries)
            entries = pa.record_batch({"end": ends} | ({"id": as_text(entries["id"])} if named else {}))
        at = 0
        while at < len(ends):
            to = max(int(ends.searchsorted(token + most, "right")), at + 1)
            rows, end = entries.slice(at, to - at), int(ends[to - 1])
            if detail := describe_oversize(end - token, options.max_bytes):
                yield Batch.of_rows(rows).with_column("reason", ["too_large"]).with_column("detail", [detail]), end
            else:
                yield _batch(files, shard, rows, _ids(files, shard, token, end - token), token, ends[at:to]), end
            at, token = to, end
        if (row := row + len(ends)) >= stop:
            return


def _by_delimiter(
    files: Files, shard: Binary, part: Part, options: ReadOptions, most: int
) -> Iterator[tuple[Batch, int]]:
    token, count, edges = 0, most, shard.edges
    stop = shard.tokens - edges.filler
    while token < stop:
        ids = _ids(files, shard, token, min(count, stop - token))
        if edges.grid and options.tokens and options.tokens.windows is None:
            _refuse_full_rows(ids, token, edges.grid, options)
        cuts = _cuts(ids, shard, options)
        if is_last := token + len(ids) == stop:
            spans = (edges.cut_start and "previous" in files) or edges.cut_end
            if not (token or spans or options.eos in ids or (edges.opens_with_bos and options.bos in ids)):
                raise _unbounded("it", shard, options)
            cuts = np.append(cuts, len(ids))
        if not len(cuts):
            if count > (longest := max(options.max_bytes + 2, _LONGEST_SEARCH)):
                raise _unbounded(f"the stretch of {count:,} ids from token {token:,} on", shard, options)
            count = min(4 * count, longest + 1)
            continue
        starts, ends = np.ones((2, len(cuts)), bool)
        starts[0], ends[-1] = token or not edges.cut_start, not (is_last and edges.cut_end)
        rows = pa.record_batch({STARTS: starts, ENDS: ends})
        if is_last and edges.filler:
            rows = rows.append_column(BEFORE_FILLER, pa.array(np.arange(len(cuts)) == len(cuts) - 1))
        yield _batch(files, shard, rows, ids[: cuts[-1]], token, cuts + token), token + int(cuts[-1])
        token, count = token + int(cuts[-1]), most


def _refuse_full_rows(ids: Ids, token: int, grid: Grid, options: ReadOptions) -> None:
    """Refuse a padded file's row that has no EOS, since it was either cut short or continues in the next row."""
    starts = np.arange(grid.length - token % grid.length, len(ids), grid.length)
    full = (ids[starts - 1] != options.eos) & (ids[starts - 1] != grid.pad)
    if options.bos is not None and options.bos in ids:
        full &= ids[starts] == options.bos
    if full.any():
        flags = f"--truncated-at {grid.length}"
        raise ShardFault(
            "pile_up",
            f"it consists of padded rows of {grid.length:,} ids, and the row that ends at token "
            f"{token + starts[full.argmax()]:,} has no EOS, so it would be joined with the next",
            f"Add {flags} if each row starts a document, or --no-windows if a long document goes on in the next row.",
            flags=flags,
        )


def _cuts(ids: Ids, shard: Binary, options: ReadOptions) -> Offsets:
    """Find where the documents after the first start. A run of delimiters stays with one document, to be collapsed."""
    delimiter = options.bos if shard.edges.opens_with_bos else options.eos
    at: Offsets = np.flatnonzero(ids == delimiter)
    if not len(at):
        return at
    breaks = np.flatnonzero(np.diff(at) > 1)
    firsts, lasts = at[np.append(0, breaks + 1)], at[np.append(breaks, len(at) - 1)]
    if shard.edges.opens_with_bos:
        # Filler before the first BOS is no document, so it stays with the first one.
        if not shard.edges.cut_start and firsts[0] and (ids[: firsts[0]] == ids[0]).all():
            firsts = firsts[1:]
        starts: Offsets = firsts[firsts > 0]
        return starts
    # Where one token is both, the last of several opens the next document.
    after = lasts + 1 - ((lasts > firsts) & (options.bos == options.eos))
    # An EOS at the very start opens the first document, unless it ends one from the previous file.
    cuts: Offsets = after[((firsts > 0) | shard.edges.cut_start) & (lasts + 1 < len(ids))]
    return cuts


def _unbounded(what: str, shard: Binary, options: ReadOptions) -> ShardFault:
    return ShardFault(
        "no_boundaries",
        f"it has no index, and {what} has no EOS (id {options.eos}) when read as {shard.dtype}, "
        "so nothing says where its documents end",
        "Check -t, --eos and --input-dtype. If they are right, tokenize the text again with `shardsmith run`.",
    )
