"""Write one unit's shards and rejects. Each file is finished in scratch space, then appears whole."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardsmith.batch import REJECT_SCHEMA, Batch, Ledger
from shardsmith.formats import parquet
from shardsmith.output.schema import Shard, Stored, file_name
from shardsmith.recipe import Recipe
from shardsmith.rules.tokens import pad, split
from shardsmith.storage import Location


@dataclass
class _Open:
    scratch: Path
    writer: Any
    first_row: int
    has_id: bool = False
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    stored_ids: int = 0


class UnitWriter(ExitStack):
    """Leaving the `with` block discards whatever `finish` has not published."""

    def __init__(self, folder: Location, source: str, recipe: Recipe, ledger: Ledger) -> None:
        super().__init__()
        self._folder, self._source, self._recipe, self._ledger = folder, source, recipe, ledger
        self._shard: _Open | None = None
        self._rejects: _Open | None = None
        self.shards: list[Shard] = []
        self.rejects: list[Stored] = []
        self.has_id = False

    def write(self, documents: Batch) -> None:
        """Add framed documents, and the rejects that the ledger has gathered since the last call."""
        with self._folder.spooling():
            if (dropped := self._ledger.take_dropped()) is not None:
                self._rejects = self._rejects or self._open(
                    dropped, lambda path: pq.ParquetWriter(path, REJECT_SCHEMA, compression="zstd")
                )
                self._rejects.writer.write_table(dropped)
            if len(documents):
                self._write_documents(documents)

    def finish(self) -> None:
        with self._folder.spooling():
            self._close_shard()
            if self._rejects:
                self.rejects.append(self._publish(self._rejects, "rejects", ".parquet"))

    def _write_documents(self, documents: Batch) -> None:
        recipe = self._recipe
        has_id = "id" in documents.rows.schema.names
        self.has_id |= has_id
        # A unit that could not be divided rolls over, between documents, at about twice the usual size.
        if self._shard and (self._shard.stored_ids >= recipe.shard_bytes // 2 or has_id > self._shard.has_id):
            self._close_shard()
        if self._shard is None:
            self._shard = self._open(documents.rows, lambda path: parquet.Writer(path, recipe, self.has_id))
            self._shard.has_id = self.has_id
        shard = self._shard
        rows = split(documents, recipe.max_length, self._ledger) if recipe.max_length else documents
        if recipe.pad_to:
            # Padding can make short rows thousands of times larger, so few are padded at a time.
            step = max(parquet.GROUP_TOKENS // recipe.pad_to, 1)
            for start in range(0, len(rows), step):
                shard.writer.write(pad(rows.slice(start, step), recipe.pad_to, recipe.pad_id, self._ledger))
        else:
            shard.writer.write(rows)
        shard.documents += len(documents)
        shard.sequences += len(rows)
        shard.tokens += len(rows.ids)
        shard.stored_ids += len(rows) * recipe.pad_to if recipe.pad_to else len(rows.ids)

    def _open(self, rows: pa.RecordBatch | pa.Table, writer_for: Callable[[Path], Any]) -> _Open:
        scratch = self.enter_context(self._folder.spool())
        writer = writer_for(scratch)
        self.callback(_close_quietly, writer)
        return _Open(scratch, writer, rows["row"][0].as_py())

    def _close_shard(self) -> None:
        if shard := self._shard:
            stored = msgspec.structs.asdict(self._publish(shard, "shards", parquet.SUFFIX))
            self.shards.append(
                Shard(**stored, documents=shard.documents, sequences=shard.sequences, tokens=shard.tokens)
            )
            self._shard = None

    def _publish(self, file: _Open, folder: str, suffix: str) -> Stored:
        file.writer.close()
        with file.scratch.open("rb") as data:
            checksum = hashlib.file_digest(data, xxhash.xxh3_128).hexdigest()
            size = data.tell()
        path = file_name(folder, self._source, file.first_row, checksum, suffix)
        (self._folder / path).publish(file.scratch)
        file.scratch.unlink(missing_ok=True)
        return Stored(path=path, bytes=size, checksum=f"xxh3-128:{checksum}")


def _close_quietly(writer: Any) -> None:
    # After a full disk, closing fails too, and would hide the first error.
    with suppress(OSError, pa.ArrowException):
        writer.close()
