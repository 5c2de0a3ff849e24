"""`Loader`: the batches of one rank, each a function of its training step alone."""

import logging
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsIndex, TypeVar

from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, DataError, ShardsmithError, StorageError, redact
from shardsmith.dataset.reader import DatasetReader, name_origins
from shardsmith.dataset.schema import Shard
from shardsmith.loader.prefetch import MOST_READS, Prefetcher, Threads
from shardsmith.loader.schedule import plan_steps, require_shuffled
from shardsmith.loader.spans import Arrays, Span, build_arrays
from shardsmith.loader.stream import Stream
from shardsmith.storage import Location

_Value = TypeVar("_Value")
_log = logging.getLogger(__name__)

# The storage client has its own quick retries. These pauses, in seconds, outlast a restart or a spell of throttling.
_PAUSES = (1, 2, 4, 8)
# By default the loader reads ahead by this many ids, in this many requests at most. A server is slow to answer, but
# answers many requests at once.
_LOCAL_AHEAD_IDS, _LOCAL_REQUESTS = 1 << 19, 2
_REMOTE_AHEAD_IDS, _REMOTE_REQUESTS = 1 << 24, MOST_READS
# Where a rank's batches are small and lie side by side, one request takes up to this many ids or steps.
_RUN_IDS, _RUN_STEPS = 1 << 18, 64


class Loader:
    """The batches of one rank, from an output of `pack` in any format, on local or remote storage.

        loader = shardsmith.Loader("s3://bucket/packed", global_batch=512, rank=rank, world_size=world_size)
        for step in range(first_step, len(loader)):
            batch = loader[step]  # {'input_ids': array, 'labels': array, 'position_ids': array}

    A batch depends only on its step, so resuming needs only the step number. Rank `r` gets the `r`-th equal slice of
    the `global_batch` sequences of a step. A last partial batch is left out.

    `seq_len` is for an output that was packed without one, whose documents are then cut into windows of that length.
    `split` is "train", or "val" for what `pack` held out. `prefetch` is how many steps to read ahead, and by default
    suits the storage. `storage_options` go to fsspec.

    Threads may share a loader, and it can be pickled or forked.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        global_batch: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        seq_len: int | None = None,
        split: str = "train",
        prefetch: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        global_batch = _check_number("global_batch", global_batch, least=1)
        self._rank, self._world_size = _check_number("rank", rank, least=0), _check_number("world_size", world_size, 1)
        _check_ranks(global_batch, self._rank, self._world_size)
        seq_len = None if seq_len is None else _check_number("seq_len", seq_len, least=1)
        self._prefetch = None if prefetch is None else _check_number("prefetch", prefetch, least=0)
        url, self._storage_options = os.fspath(path), dict(storage_options or {})
        output = _retry(lambda: DatasetReader(Location.of(url, self._storage_options)))
        require_shuffled(output)
        self._url = output.folder.path if output.folder.is_local else url
        self._head, self._split = output.head, output.resolve_split(split)
        self._shards = _retry(lambda: self._list_shards(output))
        self._schedule = plan_steps(output, self._shards, global_batch, seq_len, spell=lambda name: name)
        self._rank_ids = self._schedule.step_ids // self._world_size
        self._readers: _Readers | None = None

    @property
    def seq_len(self) -> int:
        """The number of ids in each sequence."""
        return self._schedule.seq_len

    @property
    def fingerprint(self) -> str:
        """A text that changes if the global batch of any step does. It is the same on all ranks, and for a copy."""
        checksums = [file.checksum for shard in self._shards for file in shard.files]
        return digest(f"{self._schedule.global_batch} {self.seq_len} {' '.join(checksums)}".encode())[:16]

    def __repr__(self) -> str:
        # Grain's DataLoader compares this text when it restores a checkpoint, so it must not vary from run to run.
        return (
            f"Loader({redact(self._url)!r}, global_batch={self._schedule.global_batch}, rank={self._rank}, "
            f"world_size={self._world_size}, seq_len={self.seq_len}, split={self._split!r}, "
            f"fingerprint={self.fingerprint!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": None}

    def __len__(self) -> int:
        """The number of steps, which is the same on every rank."""
        return self._schedule.steps

    def __getitem__(self, step: SupportsIndex) -> Arrays:
        """Return `input_ids`, `labels` and `position_ids`, as int64 arrays of shape (sequences, seq_len).

        Labels are not shifted. They are -100 where the loss mask says so, on padding, and on the first token of each
        piece. Positions restart at each piece.
        """
        step, readers = self._check_step(step), self._open_readers()
        span = readers.prefetcher.take(step)
        if span is None:
            start = self._find_start(step)
            span = self._read(lambda: readers.stream.read(start, start + self._rank_ids))
        return build_arrays(span, self.seq_len)

    def __iter__(self) -> Iterator[Arrays]:
        self._open_readers().prefetcher.expect(0)
        return map(self.__getitem__, range(len(self)))

    def documents(self, step: SupportsIndex) -> list[dict[str, Any]]:
        """Say where each piece of this rank's batch came from, in the batch's order.

            loader.documents(7)[0]
            # {'origin': '/data/tokens', 'source': 'a.parquet', 'row': 41, 'sequence': 0, 'offset': 0, 'tokens': 96, …}

        The piece is `input_ids[sequence, offset : offset + tokens]`. The other keys are the columns of its shard.
        """
        start, stream = self._find_start(self._check_step(step)), self._open_readers().stream
        found = []
        for piece in self._read(lambda: stream.read_pieces(start, start + self._rank_ids, self.seq_len)):
            sequence, offset = divmod(piece.position - start, self.seq_len)
            columns = name_origins(piece.columns, self._head, self._shards[piece.shard])
            found.append(columns | {"sequence": sequence, "offset": offset, "tokens": piece.tokens})
        return found

    def _list_shards(self, output: DatasetReader) -> list[Shard]:
        return [shard for shard in output.read_shard_list() if shard.split == self._split]

    def _read(self, read: Callable[[], _Value]) -> _Value:
        try:
            return _retry(read)
        except DataError:
            if self._was_replaced():
                raise DataError(
                    f"{redact(self._url)} was packed anew after this loader was opened, so its steps hold other data",
                    "Restore the earlier output, or start the training again with a new loader.",
                ) from None
            raise

    def _was_replaced(self) -> bool:
        try:
            return self._list_shards(DatasetReader(Location.of(self._url, self._storage_options))) != self._shards
        except ShardsmithError:
            return False

    def _check_step(self, step: SupportsIndex) -> int:
        step = operator.index(step)
        if not -len(self) <= step < len(self):
            raise IndexError(f"There is no step {step:,}. The steps go from 0 to {len(self) - 1:,}.")
        return step % len(self)

    def _find_start(self, step: int) -> int:
        return step * self._schedule.step_ids + self._rank * self._rank_ids

    def _open_readers(self) -> "_Readers":
        if self._readers and self._readers.pid == os.getpid():
            return self._readers
        folder = Location.of(self._url, self._storage_options)
        ahead_ids, requests = _REMOTE_AHEAD_IDS, _REMOTE_REQUESTS
        if folder.is_local:
            ahead_ids, requests = _LOCAL_AHEAD_IDS, _LOCAL_REQUESTS
        run = min(max(_RUN_IDS // self._rank_ids, 1), _RUN_STEPS) if self._world_size == 1 else 1
        depth = max(ahead_ids // self._rank_ids, 2) if self._prefetch is None else self._prefetch
        threads = Threads(requests)
        stream = Stream(folder, self._head, self._shards, threads.start if depth and not folder.is_local else None)
        read = partial(_read_steps, stream, self._find_start(0), self._schedule.step_ids, self._rank_ids)
        self._readers = _Readers(os.getpid(), stream, Prefetcher(read, threads, len(self), depth, run))
        return self._readers


@dataclass(frozen=True)
class _Readers:
    """What a forked process cannot inherit: the storage client, threads and locks."""

    pid: int
    stream: Stream
    prefetcher: Prefetcher


def _read_steps(stream: Stream, first: int, step_ids: int, rank_ids: int, steps: range) -> list[Span]:
    """Read a rank's spans of consecutive steps at once. Its span of step 0 starts at the position `first`."""
    start = first + steps.start * step_ids
    span = stream.read(start, start + (len(steps) - 1) * step_ids + rank_ids)
    return [span.cut(index * step_ids, index * step_ids + rank_ids) for index in range(len(steps))]


def _retry(read: Callable[[], _Value]) -> _Value:
    """Read again after storage trouble. Damage earns one more try too, since it may have happened on the way."""
    has_met_damage = False
    for pause in _PAUSES:
        try:
            return read()
        except StorageError as error:
            _log.warning("Trying again in %d s: %s", pause, error)
            time.sleep(pause)
        except DataError:
            if has_met_damage:
                raise
            has_met_damage = True
    return read()


def _check_number(name: str, value: SupportsIndex, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < least:
        raise ConfigError(f"{name} is {value!r}. Give a whole number of {least} or more.")
    return operator.index(value)


def _check_ranks(global_batch: int, rank: int, world_size: int) -> None:
    if rank >= world_size:
        raise ConfigError(f"rank is {rank}, and world_size is {world_size}. Give a rank from 0 to {world_size - 1}.")
    if global_batch % world_size:
        raise ConfigError(
            f"A global_batch of {global_batch:,} sequences cannot be divided equally among a world_size of "
            f"{world_size:,}. Give a multiple of {world_size:,}."
        )
