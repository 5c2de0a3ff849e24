"""Write one unit's shards, rejects and repairs. Each file is finished in scratch space, then appears whole."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Offsets
from shardsmith.core.digests import BLOCK_BYTES, checksum, digest
from shardsmith.core.errors import ConfigError, ShardsmithError
from shardsmith.core.inherited import OTHER_PLACE, inherits, swap_places
from shardsmith.core.ledger import REJECT_SCHEMA, Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.core.tally import file_of, row_of
from shardsmith.dataset.schema import (
    PENDING,
    RECIPE_FILE,
    SHARDS,
    UNLISTED_BYTES,
    Record,
    Shard,
    StoredFile,
    block_list_path,
    file_name,
)
from shardsmith.dataset.serialization import as_json
from shardsmith.formats import FORMATS
from shardsmith.formats.base import GROUP_TOKENS, NewFile, ShardSpec
from shardsmith.steps.padding import pad
from shardsmith.steps.tokens import split
from shardsmith.storage import Location, ScratchFile

_TOKENIZER_FILES = {suffix for each in FORMATS.values() for suffix in each.tokenizer_files}
# A group's log waits for this many rows, so that it does not get a row group for each tiny file.
_LOG_ROWS = 4096


@dataclass
class OpenFile:
    """A shard or a log that is being written, with its counts so far."""

    scratch: dict[str, ScratchFile]
    """By suffix, with the main file first."""
    writer: Any
    source: str
    first_row: int
    block_bytes: int
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    stored_ids: int = 0


class Publisher(ExitStack):
    """Opens files in scratch space and publishes them. Leaving the `with` block discards the rest."""

    def __init__(self, folder: Location, stages: bool = False) -> None:
        super().__init__()
        self._folder, self._stages = folder, stages

    def open_shard(self, spec: ShardSpec, source: str, first_row: int) -> OpenFile:
        kind = FORMATS[spec.recipe.format]
        writer, block_bytes = kind.writer, kind.packed_block_bytes if spec.recipe.packing else BLOCK_BYTES
        assert writer
        return self._open(source, first_row, lambda new_file: writer(new_file, spec), block_bytes)

    def publish_shard(self, shard: OpenFile, folder: str) -> Shard:
        main, *sides = self._publish(shard, folder)
        fields: dict[str, Any] = msgspec.structs.asdict(main) | {"side_files": sides}
        return Shard(**fields, documents=shard.documents, sequences=shard.sequences, tokens=shard.tokens)

    def _open(
        self, source: str, first_row: int, writer_for: Callable[[NewFile], Any], block_bytes: int = BLOCK_BYTES
    ) -> OpenFile:
        scratch: dict[str, ScratchFile] = {}
        files = self.enter_context(ExitStack())

        def new_file(suffix: str) -> ScratchFile:
            file = files.enter_context(self._folder.spool())
            file.use_blocks_of(block_bytes)
            return scratch.setdefault(suffix, file)

        writer = writer_for(new_file)
        self.callback(_close_quietly, writer)
        return OpenFile(scratch, writer, source, first_row, block_bytes)

    def _publish(self, file: OpenFile, folder: str) -> list[StoredFile]:
        file.writer.close()
        measured = {suffix: scratch.measure() for suffix, scratch in file.scratch.items()}
        # A tokenizer's name, which some side files hold, is no part of a shard's content.
        content = [
            summed.partition(":")[2] for suffix, (_, summed) in measured.items() if suffix not in _TOKENIZER_FILES
        ]
        name = content[0] if len(content) == 1 else digest("".join(content).encode())
        stem = file_name(folder, file.source, file.first_row, name, "")
        stored = []
        # The token file goes last, so that whoever globs for it finds its side files.
        for suffix, scratch in reversed(file.scratch.items()):
            size, summed = measured[suffix]
            stored.append(entry := StoredFile(path=stem + suffix, bytes=size, checksum=summed))
            if folder.startswith(SHARDS) and size > UNLISTED_BYTES:
                (self._folder / block_list_path(entry.path)).write(blocks := scratch.block_checksums())
                entry.block_checksums = checksum([blocks])
                if file.block_bytes != BLOCK_BYTES:
                    entry.block_bytes = file.block_bytes
            destination(self._folder, entry.path, self._stages).publish(scratch)
        return stored[::-1]


class UnitWriter(Publisher):
    """Writes the shards and the logs of one unit. Call `finish` to publish what is still open."""

    def __init__(
        self, folder: Location, sources: list[str], spec: ShardSpec, ledger: Ledger, stages: bool = False
    ) -> None:
        super().__init__(folder, stages)
        self._sources = pa.array(sources, pa.string())
        self._ledger = ledger
        self._shard: OpenFile | None = None
        self._logs: dict[str, OpenFile] = {}
        self._unlogged: dict[str, pa.Table] = {}
        self.spec = spec
        self.shards: list[Shard] = []
        self.logs: dict[str, list[StoredFile]] = {"rejects": [], "repairs": []}

    def write(self, documents: Batch) -> None:
        """Add framed documents, and what the ledger has gathered since the last call."""
        with self._folder.spooling():
            if len(documents):
                self._write_documents(documents)
            self._settle()

    def finish(self) -> None:
        with self._folder.spooling():
            self._settle()
            self._close_shard()
            for folder in list(self._unlogged):
                self._write_log(folder)
            for folder, log in self._logs.items():
                self.logs[folder] += self._publish(log, folder)

    def _settle(self) -> None:
        entries = self._ledger.settle()
        if entries.weighed is not None:
            other_place = OTHER_PLACE.names if inherits(self.spec.recipe.metadata) else []
            self._log("rejects", entries.weighed.select([*REJECT_SCHEMA.names, *other_place]))
        # Every text gets its EOS, so only for token rows is a repair news.
        if entries.repairs and self.spec.recipe.token_rows:
            self._log("repairs", _repairs_table(self._sources, entries.repairs))

    def _log(self, folder: str, rows: pa.Table) -> None:
        if folder in self._unlogged:
            rows = pa.concat_tables([self._unlogged[folder], rows]).combine_chunks()
        self._unlogged[folder] = rows
        if len(self._sources) == 1 or len(rows) >= _LOG_ROWS:
            self._write_log(folder)

    def _write_log(self, folder: str) -> None:
        rows = _with_row_numbers(self._unlogged.pop(folder))
        if folder not in self._logs:
            self._logs[folder] = self._open(
                rows["source"][0].as_py(),
                rows["row"][0].as_py(),
                lambda new_file: pq.ParquetWriter(new_file(".parquet"), rows.schema, compression="zstd"),
            )
        self._logs[folder].writer.write_table(swap_places(rows))

    def _write_documents(self, documents: Batch) -> None:
        recipe = self.spec.recipe
        gains_id = documents.has("id") and not self.spec.has_id
        most_ids = min(recipe.shard_bytes, FORMATS[recipe.format].most_tokens) // 2
        # A unit that could not be divided rolls over, between documents, at about twice the usual size.
        if self._shard and (self._shard.stored_ids >= most_ids or gains_id):
            self._close_shard()
        if self._shard is None:
            self.spec = replace(self.spec, has_id=self.spec.has_id or gains_id)
            key = int(documents.keys[0])
            self._shard = self.open_shard(self.spec, self._sources[file_of(key)].as_py(), row_of(key))
        shard = self._shard
        for rows in as_stored(documents, recipe, self._ledger):
            shard.writer.write(replace(rows, rows=_with_row_numbers(rows.rows)) if len(self._sources) > 1 else rows)
            shard.sequences += len(rows)
            shard.stored_ids += len(rows.ids)
        shard.documents += len(documents)
        shard.tokens += len(documents.ids)

    def _close_shard(self) -> None:
        if self._shard:
            self.shards.append(self.publish_shard(self._shard, "shards"))
            self._shard = None


def destination(output: Location, path: str, stages: bool) -> Location:
    """Say where a worker puts the file that its record lists under this path."""
    return output / (f"{PENDING}/{path}" if stages and path.startswith("shards/") else path)


def publish_record(output: Location, record: Record) -> None:
    """Publish a record, after every file that it lists. If a power cut loses the record, its unit is done again."""
    (output / record.path).write(as_json(record), durable=False)


def require_visible(output: Location) -> None:
    if (output / RECIPE_FILE).read() is None:
        raise ConfigError(f"A Ray worker cannot see the output {output}. Use storage that every node shares.")


def as_stored(documents: Batch, recipe: Recipe, ledger: Ledger) -> Iterator[Batch]:
    """Turn documents into stored rows, which are split and padded if the recipe says so."""
    rows = split(documents, recipe.max_length, ledger) if recipe.max_length else documents
    if not recipe.pad_to:
        yield rows
        return
    # Padding can make short rows thousands of times larger, so few are padded at a time.
    step = max(GROUP_TOKENS // recipe.pad_to, 1)
    for start in range(0, len(rows), step):
        yield pad(rows.slice(start, step), recipe.pad_to, recipe.pad_id, ledger)


def _with_row_numbers(rows: pa.Table | pa.RecordBatch) -> Any:
    """Turn the keys in the column `row` into row numbers."""
    return rows.set_column(rows.schema.get_field_index("row"), "row", pa.array(row_of(rows["row"].to_numpy())))


def _repairs_table(sources: pa.Array, repairs: dict[str, Offsets]) -> pa.Table:
    rows = np.concatenate(list(repairs.values()))
    order = rows.argsort(kind="stable")
    names = np.repeat(np.arange(len(repairs)), [len(numbers) for numbers in repairs.values()])
    repair = pa.array(list(repairs)).take(names[order])
    return pa.table({"source": sources.take(file_of(rows[order])), "row": rows[order], "repair": repair})


def _close_quietly(writer: Any) -> None:
    # After a full disk, closing fails too, and would hide the first error.
    with suppress(OSError, pa.ArrowException, ShardsmithError):
        writer.close()
