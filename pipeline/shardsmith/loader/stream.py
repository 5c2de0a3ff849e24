"""Read the shards of a split as one long stream of ids."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from shardsmith.core.errors import DataError, StorageError
from shardsmith.dataset.cache import Cache
from shardsmith.dataset.damage import check_size, damaged
from shardsmith.dataset.reader import as_input
from shardsmith.dataset.schema import ManifestHeader, Shard
from shardsmith.dataset.shard_reader import matching_rows
from shardsmith.loader.shards import PackedShard, divide_span, open_shard
from shardsmith.loader.spans import Span, join_spans
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location, Stalled

_SHARD_CACHE_BYTES = _GROUP_CACHE_BYTES = 64 << 20
# Opening a remote shard takes several requests in a row, so that starts when a read comes this close to it.
_OPEN_AHEAD_IDS = 1 << 25


class Piece(NamedTuple):
    """The part of a document that lies in one sequence of a batch."""

    position: int
    """The position of its first id in the stream."""
    tokens: int
    shard: int
    """The number of its shard in the split."""
    offset: int
    """The position of its first id in that shard."""
    skipped: int
    stored_tokens: int
    """A window may cut what is stored. These are the stored ids that come before the piece, and all of them."""
    columns: dict[str, Any]
    """Its provenance, its kept columns, and the stored `sequence` of the shard that holds it."""


class Stream:
    """The stored ids of some shards, end to end and with their padding. Threads may share it."""

    def __init__(
        self,
        folder: Location,
        head: ManifestHeader,
        shards: list[Shard],
        start_in_background: Callable[[Callable[[], object]], object] | None = None,
    ) -> None:
        self._folder, self._recipe, self._shards = folder, head.recipe, shards
        self._start_in_background = start_in_background
        self._starts = find_shard_starts(head, shards)
        # Where every token is trained, a mask would only repeat where the padding is.
        self._reads_mask = head.masked and head.counts.trained_tokens != head.counts.tokens
        self._open_shards = Cache(_SHARD_CACHE_BYTES, least_values=3)
        self._groups = Cache(_GROUP_CACHE_BYTES, least_values=8)

    def read(self, start: int, stop: int) -> Span:
        spans = []
        for number, first, end in divide_span(self._starts, start, stop):
            self._open_ahead(number + 1, stop)
            with self._explain_failure(number):
                spans.append(self._shard(number).read(first, end))
        return join_spans(spans)

    def read_pieces(self, start: int, stop: int, seq_len: int, only_rows: list[int] | None = None) -> list[Piece]:
        """Return the pieces of a span, or those whose `row` is listed. A piece ends where a sequence does."""
        pieces = []
        for number, first, end in divide_span(self._starts, start, stop):
            with self._explain_failure(number):
                rows = self._shard(number).read_pieces(first, end)
            if only_rows is not None:
                rows = rows.take(matching_rows(rows, {"row": only_rows}))
            base = self._starts[number]
            for columns in rows.to_pylist():
                low, stored = base + columns.pop("offset"), columns.pop("tokens")
                for cut in _cut_at_sequences(max(low, start), min(low + stored, stop), seq_len):
                    pieces.append(
                        Piece(cut.start, len(cut), number, cut.start - base, cut.start - low, stored, columns)
                    )
        return pieces

    def _open_ahead(self, number: int, position: int) -> None:
        is_near = number < len(self._shards) and self._starts[number] - position < _OPEN_AHEAD_IDS
        if self._start_in_background and is_near and number not in self._open_shards:
            # A failure here is dropped. It shows again when the shard is read.
            self._start_in_background(lambda: self._shard(number))

    def _shard(self, number: int) -> PackedShard:
        return self._open_shards.get(number, lambda: self._open(number), PackedShard.count_bytes)

    def _open(self, number: int) -> PackedShard:
        file, listed = self._files(number), self._shards[number].stored_ids(self._recipe)
        shard = open_shard(file, self._recipe, self._reads_mask, self._groups)
        if shard.stored_ids != listed:
            cause = f"{file.location} has {shard.stored_ids:,} ids, and the manifest lists {listed:,}"
            raise damaged(cause, "wrong_count")
        return shard

    def _files(self, number: int) -> InputFile:
        """Return a shard without the side files that only its own trainer reads."""
        file = as_input(self._folder, self._shards[number])
        return replace(file, sides={role: side for role, side in file.sides.items() if role in ("mask", "provenance")})

    @contextmanager
    def _explain_failure(self, number: int) -> Iterator[None]:
        """If a read fails, look for a file that is missing or cut short. A server words those like its own trouble."""
        try:
            yield
        except Stalled:
            raise
        except (DataError, StorageError):
            for file in self._files(number).files.values():
                check_size(file)
            raise


def find_shard_starts(head: ManifestHeader, shards: list[Shard]) -> list[int]:
    """Return the position in the stream at which each shard starts, followed by the end of the last."""
    return [0, *itertools.accumulate(shard.stored_ids(head.recipe) for shard in shards)]


def _cut_at_sequences(start: int, stop: int, seq_len: int) -> Iterator[range]:
    inner = range((start // seq_len + 1) * seq_len, stop, seq_len)
    return itertools.starmap(range, itertools.pairwise([start, *inner, stop]))
