"""What one of our own shards holds, in any format, packed or not: pieces of documents, and where each came from."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.core.batch import ENDS, STARTS, Batch, Flags, Offsets, concatenate, offsets_of, portion_bounds
from shardsmith.core.lazy import lazy
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardFault
from shardsmith.formats.provenance import SEQ_LENGTHS
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.reading import damaged
from shardsmith.sources.shards.documents import BATCH_TOKENS
from shardsmith.steps.token_columns import PER_TOKEN, unpack

REPACK = "Remove the shard, then repeat the `shardsmith pack` that made this output."
DOCUMENT_KEY = ("origin", "source", "row")
"""The pieces of a document agree in those of these columns that the shard has."""
_TOKEN_COLUMNS = ("input_ids", *PER_TOKEN)
_BUFFER_BYTES = 1 << 16


class ShardReader:
    """A stored row is a `sequence`. It holds one piece of a document, or several if it is packed.

        contents = ShardContents(output.input(shard), output.head.recipe)
        piece = contents.piece(contents.piece_at(1_000_000))

    Pieces come as a `Batch` without padding, whose rows are those of `origins` and an `offset` in the shard.
    A piece's `place` is its row in `origins`. Offsets count padding, as a trainer does.
    Only what is asked for is read, so no checksum is checked.
    """

    def __init__(self, file: InputFile, recipe: Recipe) -> None:
        self._files, self._recipe = file.files, recipe
        self._opened: pq.ParquetFile | None = None
        self._last: tuple[int, Batch] | None = None

    @lazy
    def origins(self) -> pa.RecordBatch:
        """For each piece, in stored order: its provenance columns and its `sequence`. No id is read."""
        rows = self._provenance.drop_columns([n for n in ("tokens", SEQ_LENGTHS) if n in self._provenance.schema.names])
        if not self._recipe.seq_len:
            return rows.append_column("sequence", pa.array(np.arange(len(rows))))
        columns = {name: rows[name].flatten() for name in rows.schema.names}
        if any(not rows[name].offsets.equals(rows["row"].offsets) for name in columns):
            raise ShardFault("bad_pieces", "its provenance columns do not have one item for each piece", REPACK)
        return pa.record_batch(columns | {"sequence": pc.list_parent_indices(rows["row"])})

    def some_origins(self, names: Collection[str]) -> pa.Table:
        """Those of these provenance columns that it has, for each piece. No other is read."""
        with self._parquet() as parquet:
            rows = parquet.read([name for name in names if name in self._columns], use_threads=False)
            if self._recipe.seq_len:
                return pa.table({name: rows[name].combine_chunks().flatten() for name in rows.schema.names})
            return rows

    def piece(self, place: int) -> Batch:
        block, at = self._block_of(place)
        return block.slice(at, 1)

    def piece_at(self, offset: int) -> int:
        """The place of the piece that holds this token, or that this padding follows."""
        number = int(self._blocks[1].searchsorted(offset, "right")) - 1
        block, _ = self._block_of(first := int(self._first_pieces[number]))
        return first + int(block.rows["offset"].to_numpy().searchsorted(offset, "right")) - 1

    def lengths(self, places: Offsets) -> list[int]:
        if not self._recipe.seq_len:
            return [int(block.lengths[at]) for block, at in map(self._block_of, places.tolist())]
        # Packed pieces lie all over the shard, so their ids are left unread.
        sequences, lists = self._sequences[places], self._provenance[SEQ_LENGTHS]
        items = lists.offsets.to_numpy()[sequences] + places - self._sequences.searchsorted(sequences)
        return list(lists.values.take(items).to_pylist())

    def ends_row(self, place: int) -> bool:
        return bool(place + 1 == len(self._sequences) or self._sequences[place + 1] != self._sequences[place])

    def pieces(self) -> Iterator[Batch]:
        """Yield all pieces, in stored order."""
        return map(self._pieces, range(len(self._blocks[0]) - 1))

    def documents(self) -> Iterator[Batch]:
        """Pieces joined again. A document has the `sequence` of its first piece, and comes when its last is read."""
        stored = self.pieces()
        if "piece" not in self.origins.schema.names:
            yield from stored
            return
        documents = self._document_numbers()
        blocks = self._blocks[0].searchsorted(self._sequences, "right") - 1
        due = np.zeros(len(documents), np.int64)
        np.maximum.at(due, documents, blocks)
        waiting = defaultdict(list)
        for block, pieces in enumerate(stored):
            own = documents[slice(*blocks.searchsorted([block, block + 1]))]
            pieces = pieces.with_column("document", own)
            for later in np.unique(due[own]).tolist():
                waiting[later].append(pieces.take(np.flatnonzero(due[own] == later)))
            if block in waiting:
                yield from _joined(concatenate(waiting.pop(block))).portions(BATCH_TOKENS)

    def _document_numbers(self) -> Offsets:
        """For each piece, the place of its document's first piece."""
        origins = self.origins
        keys = [name for name in DOCUMENT_KEY if name in origins.schema.names]
        order = pc.sort_indices(origins, [(name, "ascending") for name in (*keys, "piece")]).to_numpy().astype(np.int64)
        ordered = origins.take(order)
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

    @contextmanager
    def _parquet(self) -> Iterator[pq.ParquetFile]:
        file = self._files.get("provenance", self._files["data"])
        try:
            # It reads by ranges and holds nothing open, so it need not be closed.
            self._opened = self._opened or pq.ParquetFile(file.location.open(file.size, _BUFFER_BYTES))
            yield self._opened
        except (pa.ArrowException, OSError):
            raise damaged(f"{file.name} is damaged", "unreadable") from None

    @lazy
    def _columns(self) -> list[str]:
        with self._parquet() as parquet:
            return list(parquet.schema_arrow.names)

    @lazy
    def _provenance(self) -> pa.RecordBatch:
        with self._parquet() as parquet:
            names = [name for name in self._columns if name not in _TOKEN_COLUMNS]
            return pa.concat_batches(parquet.read(names, use_threads=False).to_batches())

    @lazy
    def _sequences(self) -> Offsets:
        return np.asarray(self.origins["sequence"], np.int64)

    @lazy
    def _blocks(self) -> tuple[Offsets, Offsets]:
        """The row and the token at which each block starts, and the ends. A block is read at once."""
        if FORMATS[self._recipe.format].is_flat:
            offsets = offsets_of(self._provenance["tokens"].to_numpy())
            return (rows := portion_bounds(offsets, BATCH_TOKENS)), offsets[rows]
        with self._parquet() as parquet:
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        return offsets_of([each.num_rows for each in groups]), offsets_of([g.column(0).num_values for g in groups])

    @lazy
    def _first_pieces(self) -> Offsets:
        """The place at which each block starts, and the end."""
        return self._sequences.searchsorted(self._blocks[0])

    def _block_of(self, place: int) -> tuple[Batch, int]:
        """The pieces that are read with this one, and its place among them. The last block is kept."""
        number = int(self._first_pieces.searchsorted(place, "right")) - 1
        if not self._last or self._last[0] != number:
            self._last = number, self._pieces(number)
        return self._last[1], place - int(self._first_pieces[number])

    def _stored(self, block: int) -> Batch:
        (first, stop), (start, end) = (bounds[block : block + 2].tolist() for bounds in self._blocks)
        rows = self._provenance.slice(first, stop - first)
        if not FORMATS[self._recipe.format].is_flat:
            with self._parquet() as parquet:
                names = [name for name in self._columns if name in _TOKEN_COLUMNS]
                lists = pa.concat_batches(parquet.read_row_group(block, names, use_threads=False).to_batches())
            return replace(_unpacked(lists, first), rows=rows)
        dtype = np.dtype(self._recipe.dtype)
        ids = self._files["data"].array(dtype, self._header_bytes + start * dtype.itemsize, end - start)
        mask = self._files["mask"].array(np.uint8, start, end - start) != 0 if "mask" in self._files else None
        return Batch(rows, ids, offsets_of(rows["tokens"].to_numpy()), mask)

    @lazy
    def _header_bytes(self) -> int:
        return FORMATS[self._recipe.format].describe(self._files).start

    def _pieces(self, block: int) -> Batch:
        stored, (rows, tokens) = self._stored(block), self._blocks
        first, stop = self._first_pieces[block : block + 2].tolist()
        owners = self._sequences[first:stop] - rows[block]
        starts = stored.offsets[:-1]
        if self._recipe.seq_len:
            starts, lengths, content = _divided(stored, owners, self._recipe, int(rows[block]))
            stored = replace(stored, attention=None).keep_tokens(content)
        else:
            if stored.attention is not None:
                stored = replace(stored, attention=None).keep_tokens(stored.attention)
            lengths = stored.lengths
        origins = self.origins.slice(first, stop - first).append_column("offset", pa.array(starts + tokens[block]))
        return Batch(origins, stored.ids, offsets_of(lengths), stored.mask)


def _unpacked(lists: pa.RecordBatch, first: int) -> Batch:
    place = {"source": pa.repeat("", len(lists)), "row": np.arange(first, first + len(lists))}
    ledger = Ledger()
    batch = unpack(
        Batch.of_rows(pa.record_batch(dict(zip(lists.schema.names, lists.columns, strict=True)) | place)), ledger
    )
    if rejects := ledger.settle().rejects:
        reject = rejects.slice(0, 1).to_pylist()[0]
        raise damaged(f"in its row {reject['row']:,}, {reject['detail']}", reject["reason"])
    return batch


def _divided(stored: Batch, owners: Offsets, recipe: Recipe, first: int) -> tuple[Offsets, Offsets, Flags]:
    """Where the pieces of packed rows start, how long they are, and which ids are no padding."""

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


def _joined(pieces: Batch) -> Batch:
    pieces = pieces.take(np.lexsort([pieces.rows[name].to_numpy() for name in ("piece", "document")]))
    bounds = np.append(np.flatnonzero(pieces.rows["piece"].to_numpy() == 0), len(pieces))
    rows = pieces.rows.take(bounds[:-1]).drop_columns(["piece", "document"])
    whole = Batch(rows, pieces.ids, pieces.offsets[bounds], pieces.mask)
    return whole.with_column(ENDS, pieces.flags(ENDS)[bounds[1:] - 1])
