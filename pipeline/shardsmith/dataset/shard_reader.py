"""Read one shard of an output, in any format: as stored rows, as pieces or as whole documents."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Flags, Ids, Offsets, concatenate, offsets_of, portion_bounds
from shardsmith.core.columns import ENDS, MIX_SOURCE, PER_TOKEN, REPEAT, SEQ_LENGTHS, STARTS
from shardsmith.core.inherited import swap_places
from shardsmith.core.lazy import lazy
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.damage import check_sums, damaged, open_parquet
from shardsmith.formats import FORMATS
from shardsmith.formats.base import File, ShardFault
from shardsmith.formats.provenance import padding_of
from shardsmith.sources.discovery import InputFile
from shardsmith.steps.token_columns import unpack

Query = Mapping[str, Sequence[str | int | None]]
"""For each column, the values of which a matching row has one."""

REPACK = "Remove the shard, then repeat the `shardsmith pack` that made this output."
BLOCK_TOKENS = 1 << 20
# Reading so many unwanted bytes costs about as much as another request.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 64 << 10, 4 << 20
# The pieces of one document agree in those of these columns that the shard has.
DOCUMENT_KEY = ("origin", "source", "row", MIX_SOURCE, REPEAT)
_TOKEN_COLUMNS = ("input_ids", *PER_TOKEN)


class ShardReader:
    """Reads only the parts of a shard that are asked for, and so checks no checksum. Threads may share it.

    A stored row is a *sequence*. It holds one *piece* of a document, or several if it is packed. Both are numbered in
    stored order. A *block* is the rows that are read at once: a Parquet row group, or about `block_tokens` ids.

    Pieces come as a `Batch` without padding. Its columns are those of `provenance`, and the `offset` of the piece's
    first token in the shard. Offsets count padding, as a trainer does.
    """

    def __init__(self, file: InputFile, recipe: Recipe, block_tokens: int = BLOCK_TOKENS) -> None:
        self.file, self._recipe, self._block_tokens = file, recipe, block_tokens
        # A flat shard has a Parquet file beside it, with the columns that a Parquet shard holds itself.
        self._is_flat = FORMATS[recipe.format].is_flat
        self._table = file.files["provenance" if self._is_flat else "data"]
        self._last_block: tuple[int, Batch] | None = None

    @classmethod
    def checked(cls, file: InputFile, recipe: Recipe) -> "ShardReader":
        """Check the checksums of a shard that will be read whole, and open it."""
        file = file.held()
        check_sums(file)
        return cls(file, recipe)

    @property
    def sequences(self) -> int:
        return int(self._footer.num_rows)

    @property
    def blocks(self) -> int:
        return len(self._block_starts[0]) - 1

    @property
    def nbytes(self) -> int:
        """About the memory that the reader needs for `read_block`."""
        return int(self._stored_columns.nbytes if self._is_flat else 0) + 10 * int(self._footer.serialized_size)

    def find_row(self, sequence: int) -> tuple[int, int]:
        """Return the block that holds a stored row, and the row's index in that block."""
        first_rows = self._block_starts[0]
        block = int(first_rows.searchsorted(sequence, "right")) - 1
        return block, sequence - int(first_rows[block])

    def read_block(self, block: int) -> Batch:
        """Return stored rows with their padding and their columns, which are the same in every format."""
        stored = self._read_stored(block, self._column_names)
        if not (self._is_flat and self._recipe.seq_len):
            return stored
        # A flat shard stores no attention mask.
        padding = padding_of(stored.rows)
        return replace(stored, attention=stored.between(np.zeros_like(padding), padding))

    def read_rows(self, rows: Offsets) -> Iterator[Batch]:
        """Yield these ascending rows of a shard that is not packed, without padding, a block's worth at a time.

        Of a flat shard, only the ranges that hold the rows are read.
        """
        first_rows, files = self._block_starts[0], self.file.files
        blocks = first_rows.searchsorted(rows, "right") - 1
        for block in np.unique(blocks).tolist():
            own = rows[slice(*blocks.searchsorted([block, block + 1]))]
            if not self._is_flat:
                yield self._read_pieces(block).take(own - first_rows[block])
                continue
            starts, ends = self._row_offsets[own], self._row_offsets[own + 1]
            ids = _read_runs(files["data"], np.dtype(self._recipe.dtype), self._header_bytes, starts, ends)
            mask = _read_runs(files["mask"], np.dtype(np.uint8), 0, starts, ends) != 0 if "mask" in files else None
            yield Batch(
                self.provenance.take(own).append_column("offset", pa.array(starts)),
                ids,
                offsets_of(ends - starts),
                mask,
            )

    @lazy
    def provenance(self) -> pa.RecordBatch:
        """For each piece, the columns that say where it came from, and its `sequence`. No id is read.

        `source` and `row` name the input of this output. `swap_places` gives the place that a piece inherits instead.
        """
        rows = swap_places(self._stored_columns)
        if self._is_flat:
            rows = rows.drop_columns(["tokens"])
        if not self._recipe.seq_len:
            return rows.append_column("sequence", pa.array(np.arange(len(rows))))
        columns = {name: rows[name].flatten() for name in rows.schema.names if name != SEQ_LENGTHS}
        if any(not rows[name].offsets.equals(rows["row"].offsets) for name in columns):
            raise ShardFault("bad_pieces", "its provenance columns do not have one item for each piece", REPACK)
        return pa.record_batch(columns | {"sequence": pc.list_parent_indices(rows["row"])})

    def find_documents(self, query: Query) -> Offsets:
        """Return the first piece of each matching document. Only the columns of the query are read."""
        if "piece" in self._column_names:
            query = {**query, "piece": [0]}
        with open_parquet(self._table, self._footer) as parquet:
            rows = parquet.read([name for name in query if name in self._column_names], use_threads=False)
        if self._recipe.seq_len:
            rows = pa.table({name: rows[name].combine_chunks().flatten() for name in rows.schema.names})
        return matching_rows(rows, query)

    def document_pieces(self, piece: int) -> Offsets:
        """Return all pieces of the document that this piece belongs to, in the document's order."""
        rows = self.provenance
        if "piece" not in rows.schema.names:
            return np.array([piece])
        pieces = matching_rows(
            rows, {name: [rows[name][piece].as_py()] for name in DOCUMENT_KEY if name in rows.schema.names}
        )
        return pieces[np.argsort(rows["piece"].take(pieces))]

    def piece(self, piece: int) -> Batch:
        block, at = self._block_of(piece)
        return block.slice(at, 1)

    def piece_at(self, offset: int) -> int:
        """Return the piece that holds the token at this offset, or that the padding at this offset follows."""
        first = int(self._first_pieces[self._block_starts[1].searchsorted(offset, "right") - 1])
        block, _ = self._block_of(first)
        return first + int(block.rows["offset"].to_numpy().searchsorted(offset, "right")) - 1

    def lengths(self, pieces: Offsets) -> list[int]:
        if not self._recipe.seq_len:
            return [int(block.lengths[at]) for block, at in map(self._block_of, pieces.tolist())]
        # Packed pieces lie all over the shard, so their ids are left unread.
        sequences, lists = self._piece_rows[pieces], self._stored_columns[SEQ_LENGTHS]
        items = lists.offsets.to_numpy()[sequences] + pieces - self._piece_rows.searchsorted(sequences)
        return list(lists.values.take(items).to_pylist())

    def piece_lengths(self) -> Offsets:
        """Return the tokens of every piece, without padding. Ids are read only if the shard lists no lengths."""
        stored = self._stored_columns
        if self._recipe.seq_len:
            lists, rows = stored[SEQ_LENGTHS], self._piece_rows
            items = lists.offsets.to_numpy()[rows] + np.arange(len(rows)) - rows.searchsorted(rows)
            return np.asarray(lists.values.take(items), np.int64)
        if self._is_flat and not self._recipe.pad_to:
            return np.asarray(stored["tokens"], np.int64)
        return np.concatenate([pieces.lengths for pieces in self.pieces()])

    def ends_row(self, piece: int) -> bool:
        return bool(piece + 1 == len(self._piece_rows) or self._piece_rows[piece + 1] != self._piece_rows[piece])

    def pieces(self) -> Iterator[Batch]:
        """Yield all pieces, in stored order."""
        return map(self._read_pieces, range(self.blocks))

    def documents(self) -> Iterator[Batch]:
        """Yield each document as soon as its last piece is read. It has the `sequence` of its first piece."""
        if "piece" not in self.provenance.schema.names:
            yield from self.pieces()
            return
        documents = _first_piece_of_each(self.provenance)
        blocks = self._block_starts[0].searchsorted(self._piece_rows, "right") - 1
        last_block = np.zeros(len(documents), np.int64)
        np.maximum.at(last_block, documents, blocks)
        waiting = defaultdict(list)
        for block, pieces in enumerate(self.pieces()):
            own = documents[self._first_pieces[block] : self._first_pieces[block + 1]]
            pieces = pieces.with_column("document", own)
            for later in np.unique(last_block[own]).tolist():
                waiting[later].append(pieces.take(np.flatnonzero(last_block[own] == later)))
            if block in waiting:
                yield from _join_pieces(concatenate(waiting.pop(block))).portions(BLOCK_TOKENS)

    @lazy
    def _footer(self) -> pq.FileMetaData:
        with open_parquet(self._table) as parquet:
            return parquet.metadata

    @lazy
    def _column_names(self) -> list[str]:
        with open_parquet(self._table, self._footer) as parquet:
            return list(parquet.schema_arrow.names)

    @lazy
    def _stored_columns(self) -> pa.RecordBatch:
        """For each stored row, every column but those that have a value for each token."""
        with open_parquet(self._table, self._footer) as parquet:
            names = [name for name in self._column_names if name not in _TOKEN_COLUMNS]
            return pa.concat_batches(parquet.read(names, use_threads=False).to_batches())

    @lazy
    def _piece_rows(self) -> Offsets:
        return np.asarray(self.provenance["sequence"], np.int64)

    @lazy
    def _row_offsets(self) -> Offsets:
        """The token at which each row of a flat shard starts, followed by the number of tokens."""
        return offsets_of(self._stored_columns["tokens"].to_numpy())

    @lazy
    def _block_starts(self) -> tuple[Offsets, Offsets]:
        """The row and the token at which each block starts, followed by the shard's totals."""
        if self._is_flat:
            rows = portion_bounds(self._row_offsets, self._block_tokens)
            return rows, self._row_offsets[rows]
        groups = list(map(self._footer.row_group, range(self._footer.num_row_groups)))
        return offsets_of([each.num_rows for each in groups]), offsets_of([g.column(0).num_values for g in groups])

    @lazy
    def _first_pieces(self) -> Offsets:
        """The piece at which each block starts, followed by the number of pieces."""
        return self._piece_rows.searchsorted(self._block_starts[0])

    @lazy
    def _header_bytes(self) -> int:
        return FORMATS[self._recipe.format].describe(self.file.files).start

    def _block_of(self, piece: int) -> tuple[Batch, int]:
        """Return the pieces of the block that holds this piece, and its index among them."""
        number = int(self._first_pieces.searchsorted(piece, "right")) - 1
        last = self._last_block
        if last is None or last[0] != number:
            last = self._last_block = number, self._read_pieces(number)
        return last[1], piece - int(self._first_pieces[number])

    def _read_stored(self, block: int, names: Sequence[str]) -> Batch:
        """Return the stored rows of a block, with at least those of these columns that the shard has."""
        (first, stop), (start, end) = (starts[block : block + 2].tolist() for starts in self._block_starts)
        if not self._is_flat:
            with open_parquet(self._table, self._footer) as parquet:
                names = [name for name in self._column_names if name in names]
                rows = pa.concat_batches(parquet.read_row_group(block, names, use_threads=False).to_batches())
            return _unpack_tokens(rows, first)
        rows, dtype, files = (
            self._stored_columns.slice(first, stop - first),
            np.dtype(self._recipe.dtype),
            self.file.files,
        )
        ids = files["data"].array(dtype, self._header_bytes + start * dtype.itemsize, end - start)
        mask = files["mask"].array(np.uint8, start, end - start) != 0 if "mask" in files else None
        return Batch(rows.drop_columns(["tokens"]), ids, offsets_of(rows["tokens"].to_numpy()), mask)

    def _read_pieces(self, block: int) -> Batch:
        stored = self._read_stored(block, (*_TOKEN_COLUMNS, SEQ_LENGTHS))
        first_row, first_token = (int(starts[block]) for starts in self._block_starts)
        first, stop = self._first_pieces[block : block + 2].tolist()
        starts, content = stored.offsets[:-1], stored.attention
        if self._recipe.seq_len:
            owners = self._piece_rows[first:stop] - first_row
            starts, lengths, content = _divide_packed(stored, owners, self._recipe, first_row)
        if content is not None:
            stored = replace(stored, attention=None).keep_tokens(content)
        rows = self.provenance.slice(first, stop - first).append_column("offset", pa.array(starts + first_token))
        return Batch(rows, stored.ids, offsets_of(lengths) if self._recipe.seq_len else stored.offsets, stored.mask)


def matching_rows(rows: pa.Table | pa.RecordBatch, query: Query) -> Offsets:
    if not query.keys() <= set(rows.schema.names):
        return np.empty(0, np.int64)
    matches = np.ones(len(rows), bool)
    for name, values in query.items():
        matches &= np.asarray(pc.is_in(rows[name], pa.array(values)))
    return np.flatnonzero(matches)


def _read_runs(file: File, dtype: np.dtype[Any], header_bytes: int, starts: Offsets, ends: Offsets) -> Ids:
    """Read and join these ascending runs of an array. Runs that lie close together share a request."""
    gap = _LOCAL_GAP_BYTES if file.location.is_local else _REMOTE_GAP_BYTES
    cuts = np.flatnonzero((starts[1:] - ends[:-1]) * dtype.itemsize > gap) + 1
    spans, runs = list(zip(starts.tolist(), ends.tolist(), strict=True)), []
    for first, stop in itertools.pairwise([0, *cuts.tolist(), len(spans)]):
        at = spans[first][0]
        values = file.array(dtype, header_bytes + at * dtype.itemsize, spans[stop - 1][1] - at)
        runs += [values[start - at : end - at] for start, end in spans[first:stop]]
    return np.concatenate(runs)


def _unpack_tokens(rows: pa.RecordBatch, first_row: int) -> Batch:
    """Move the token columns of Parquet rows into the arrays of a batch, and check that they agree."""
    lists = {name: rows[name] for name in rows.schema.names if name in _TOKEN_COLUMNS}
    where = {"source": pa.repeat("", len(rows)), "row": np.arange(first_row, first_row + len(rows))}
    ledger = Ledger()
    batch = unpack(Batch.of_rows(pa.record_batch(lists | where)), ledger)
    if rejects := ledger.settle().rejects:
        reject = rejects.slice(0, 1).to_pylist()[0]
        raise damaged(f"in its row {reject['row']:,}, {reject['detail']}", reject["reason"])
    return replace(batch, rows=rows.drop_columns(list(lists)))


def _divide_packed(stored: Batch, owners: Offsets, recipe: Recipe, first: int) -> tuple[Offsets, Offsets, Flags]:
    """Return where the pieces of packed rows start, how long they are, and which ids are no padding.

    `owners` has the row of each piece, counted from the row `first` of the shard.
    """

    def refuse(kind: str, cause: str, rows: Offsets) -> None:
        if len(rows):
            raise ShardFault(kind, cause, REPACK, first + int(rows[0]))

    lists = stored.rows[SEQ_LENGTHS]
    lengths, counts = np.asarray(lists.flatten(), np.int64), pc.list_value_length(lists).to_numpy()
    bounds, ends = offsets_of(lengths), offsets_of(counts)[1:]
    extra = counts - np.bincount(owners, minlength=len(stored))
    refuse(
        "wrong_length", f"a row does not have {recipe.seq_len:,} ids", np.flatnonzero(stored.lengths != recipe.seq_len)
    )
    unfit = (bounds[ends] != stored.offsets[1:]) | (extra < 0) | (extra > 1)
    unfit[ends.searchsorted(np.flatnonzero(lengths < 1), "right")] = True
    refuse("bad_pieces", f"the {SEQ_LENGTHS} of a row are not those of its pieces and padding", np.flatnonzero(unfit))
    is_piece = np.ones(len(lengths), bool)
    is_piece[ends[extra == 1] - 1] = False
    content = np.repeat(is_piece, lengths)
    padding = np.flatnonzero(~content)
    wrong = padding[stored.ids[padding] != recipe.pad_id]
    refuse("wrong_pad_token", f"a row is padded with another id than {recipe.pad_id}", stored.rows_of(wrong))
    trained = padding if stored.mask is None else padding[stored.mask[padding]]
    refuse("padding_trained", "a row has labels on its padding", stored.rows_of(trained))
    if stored.attention is not None:
        wrong = np.flatnonzero(stored.attention != content)
        refuse("wrong_padding", "the attention_mask of a row does not hide just its padding", stored.rows_of(wrong))
    return bounds[:-1][is_piece], lengths[is_piece], content


def _first_piece_of_each(rows: pa.RecordBatch) -> Offsets:
    """For each piece, find the first piece of its document. Fail if a document lacks a piece or has one twice."""
    keys = [name for name in DOCUMENT_KEY if name in rows.schema.names]
    order = pc.sort_indices(rows, [(name, "ascending") for name in (*keys, "piece")]).to_numpy().astype(np.int64)
    ordered = rows.take(order)
    goes_on = [np.array(pc.equal(ordered[name][1:], ordered[name][:-1]), bool) for name in keys]
    is_first = np.append(True, ~np.logical_and.reduce(goes_on))
    firsts = np.flatnonzero(is_first)[is_first.cumsum() - 1]
    wrong = ordered["piece"].to_numpy() != np.arange(len(order)) - firsts
    wrong |= np.array(ordered[STARTS], bool) & ~is_first
    wrong |= np.array(ordered[ENDS], bool) & ~np.append(is_first[1:], True)
    if wrong.any():
        piece = ordered.slice(wrong.argmax(), 1).to_pylist()[0]
        cause = f"a piece of {piece['source']}, row {piece['row']:,}, is missing or repeated"
        raise ShardFault("bad_pieces", cause, REPACK, piece["sequence"])
    numbers = np.empty(len(order), np.int64)
    numbers[order] = order[firsts]
    return numbers


def _join_pieces(pieces: Batch) -> Batch:
    pieces = pieces.take(np.lexsort([pieces.rows[name].to_numpy() for name in ("piece", "document")]))
    bounds = np.append(np.flatnonzero(pieces.rows["piece"].to_numpy() == 0), len(pieces))
    rows = pieces.rows.take(bounds[:-1]).drop_columns(["piece", "document"])
    whole = Batch(rows, pieces.ids, pieces.offsets[bounds], pieces.mask)
    return whole.with_column(ENDS, pieces.flags(ENDS)[bounds[1:] - 1])
