"""What `open_dataset` returns: the sequences of one split, each as a dictionary."""

import itertools
import operator
import os
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, SupportsIndex, overload

import numpy as np

from shardsmith.core.batch import Batch
from shardsmith.core.columns import IGNORED_LABEL
from shardsmith.core.digests import BLOCK_CHECKSUM_BYTES
from shardsmith.core.errors import redact
from shardsmith.dataset.cache import Cache
from shardsmith.dataset.damage import check_reads, check_size, check_sum, damaged, explain_damage
from shardsmith.dataset.reader import DatasetReader, as_input
from shardsmith.dataset.schema import UNLISTED_BYTES
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location

Item = dict[str, Any]

_CACHE_BYTES = 256 << 20
# An index reads this much of a binary shard. Fewer tokens would take about as long, on a disk or over a network.
_BLOCK_TOKENS = 1 << 14
# An index checks the checksum of a file up to this size: some hundredths of a second on a disk, or one small request.
_CHECKED_LOCAL_BYTES, _CHECKED_REMOTE_BYTES = 128 << 20, UNLISTED_BYTES


class TokenDataset:
    """The sequences of one split, in the manifest's order. Threads may share it, and it can be pickled or forked."""

    def __init__(self, url: str, split: str, storage_options: dict[str, Any]) -> None:
        output = DatasetReader(Location.of(url, storage_options))
        output.check_counts()
        self._recipe = output.head.recipe
        self._split = output.resolve_split(split)
        self._url = output.folder.path if output.folder.is_local else url
        self._storage_options = storage_options
        self._shards = [shard for shard in output.manifest.shards if shard.split == self._split]
        self._starts = [0, *itertools.accumulate(shard.sequences for shard in self._shards)]
        self._checked: set[int] = set()
        self._state: _ProcessState | None = None

    def __repr__(self) -> str:
        return f"<TokenDataset of {len(self):,} sequences: the {self._split} split of {redact(self._url)}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": None, "_checked": set()}

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: SupportsIndex) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sequence {index:,} in the {self._split} split, which has {len(self):,}.")
        index %= len(self)
        number = bisect_right(self._starts, index) - 1
        cache = self._process_state().cache
        shard = cache.get(number, lambda: self._open(number, whole=False), _open_bytes)
        block, row = shard.find_row(index - self._starts[number])
        rows = cache.get((number, block), lambda: _read_block(shard, block), _block_bytes)
        return next(_items(rows.slice(row, 1)))

    def __iter__(self) -> Iterator[Item]:
        for number in range(len(self._shards)):
            shard = self._open(number, whole=True)
            with explain_damage(shard.file):
                for block in range(shard.blocks):
                    yield from _items(shard.read_block(block))

    def _process_state(self) -> "_ProcessState":
        if self._state is None or self._state.pid != os.getpid():
            self._state = _ProcessState(Location.of(self._url, self._storage_options))
        return self._state

    def _open(self, number: int, whole: bool) -> ShardReader:
        """Open a shard. A small file is checked at once, and a large one block by block as it is read."""
        listed, folder = self._shards[number], self._process_state().folder
        file = as_input(folder, listed)
        # The other side files are for trainers, and are not read.
        file = replace(file, sides={role: file.sides[role] for role in ("mask", "provenance") if role in file.sides})
        limit = _CHECKED_LOCAL_BYTES if folder.is_local else _CHECKED_REMOTE_BYTES
        with explain_damage(file):
            if not folder.is_local:
                # Then one download serves both the checksum and the rows.
                file = file.held(_CACHE_BYTES if whole else limit)
            checked = [each.name for role, each in file.files.items() if _is_checked_at_once(file, role, whole, limit)]
            if whole or number not in self._checked:
                for each in file.files.values():
                    if each.name in checked:
                        check_sum(each, file.checksums[each.name])
                    else:
                        check_size(each)
                self._checked.add(number)
            file = check_reads(file, checked)
            shard = ShardReader(file, self._recipe) if whole else ShardReader(file, self._recipe, _BLOCK_TOKENS)
            if shard.sequences != listed.sequences:
                cause = f"{file.location} has {shard.sequences:,} rows, and the manifest lists {listed.sequences:,}"
                raise damaged(cause, "wrong_count")
        return shard


def _is_checked_at_once(shard: InputFile, role: str, whole: bool, limit: int) -> bool:
    file = shard.files[role]
    # Without block checksums, only the checksum of the whole file can vouch for what is read.
    return file.size <= limit or ((whole or role == "provenance") and file.name not in shard.block_lists)


def _open_bytes(shard: ShardReader) -> int:
    """Estimate the memory of an open shard. It may keep a small remote file, and a large file's block checksums."""
    total = shard.nbytes
    for file in shard.file.files.values():
        if file.name in shard.file.block_lists:
            _, _, block_bytes = shard.file.block_lists[file.name]
            total += file.size // block_bytes * BLOCK_CHECKSUM_BYTES
        if not file.location.is_local:
            total += min(file.size, _CHECKED_REMOTE_BYTES)
    return total


class _ProcessState:
    """What a forked process cannot inherit: the storage client, and a cache whose lock another thread may hold."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.pid = folder, os.getpid()
        # The last shard and its block always stay.
        self.cache = Cache(_CACHE_BYTES, least_values=2)


def _read_block(shard: ShardReader, block: int) -> Batch:
    with explain_damage(shard.file):
        return shard.read_block(block)


def _block_bytes(rows: Batch) -> int:
    # The masks take a byte for each id.
    return int(rows.rows.nbytes) + rows.ids.nbytes + 2 * len(rows.ids)


def _items(rows: Batch) -> Iterator[Item]:
    """Yield each sequence with arrays of its own. They are int64, the type that PyTorch's losses need."""
    spans = itertools.starmap(slice, itertools.pairwise(rows.offsets.tolist()))
    for span, columns in zip(spans, rows.rows.to_pylist(), strict=True):
        item = {"input_ids": rows.ids[span].astype(np.int64)}
        if rows.attention is not None:
            item["attention_mask"] = rows.attention[span].astype(np.int64)
        if rows.mask is not None:
            item["labels"] = np.where(rows.mask[span], item["input_ids"], IGNORED_LABEL)
        yield item | columns
