"""How `verify` reads a packed shard: as the documents that were packed, so that the usual steps apply to them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardsmith.build.source import RowChunk
from shardsmith.build.token_source import TokenSource
from shardsmith.build.units import Unit
from shardsmith.core.batch import Batch, Flags
from shardsmith.core.columns import CHAT, ENDS, STARTS
from shardsmith.dataset.shard_reader import REPACK, ShardReader
from shardsmith.formats.base import ShardFault
from shardsmith.shuffle.rng import is_held_out
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part


@dataclass(frozen=True, kw_only=True)
class PackedSource(TokenSource):
    held_out: frozenset[str] = frozenset()
    """The shards that the manifest lists for validation."""
    made_from_text: bool = False

    def units(self, file: InputFile) -> list[Unit]:
        """Make one unit of the whole shard, as a document's pieces may lie anywhere in it."""
        units = super().units(file)
        return [replace(units[0], part=Part(file.stat.size, rows=sum(unit.part.rows or 0 for unit in units)), of=1)]

    def read(self, unit: Unit) -> Iterator[RowChunk]:
        contents = ShardReader.checked(unit.file, self.recipe)
        left = count = (
            np.count_nonzero(contents.provenance["piece"].to_numpy() == 0)
            if self.recipe.seq_len
            else len(contents.provenance)
        )
        for documents in contents.documents():
            self._check(documents, unit.file.source in self.held_out)
            place = {"source": pa.repeat(unit.file.source, len(documents)), "row": documents.rows["sequence"]}
            edges = {name: documents.flags(name) for name in (STARTS, ENDS)}
            is_chat, documents = documents.flags(CHAT), replace(documents, rows=pa.record_batch(place | edges))
            for chat in np.unique(is_chat).tolist():
                rows = documents if (is_chat == chat).all() else documents.take(np.flatnonzero(is_chat == chat))
                left -= len(rows)
                if chat:
                    rows = rows.with_column(CHAT, np.ones(len(rows), bool))
                yield RowChunk(replace(unit, file=replace(unit.file, is_chat=chat)), rows, 1 - left / count)

    def _check(self, documents: Batch, is_val: bool) -> None:
        def refuse(kind: str, fault: str, wrong: Flags) -> None:
            if wrong.any():
                first = documents.rows.slice(wrong.argmax(), 1).to_pylist()[0]
                raise ShardFault(kind, f"{first['source']}, row {first['row']:,}, {fault}", REPACK, first["sequence"])

        assert self.recipe.packing
        if self.made_from_text:
            refuse("bad_pieces", "has lost a piece", ~(documents.flags(STARTS) & documents.flags(ENDS)))
        wrong = is_held_out(documents, self.recipe.packing) != is_val
        basis = self.recipe.mixture.val_by if self.recipe.mixture and self.recipe.mixture.val_by else "content"
        refuse("wrong_split", f"belongs to the {'train' if is_val else 'val'} split by its {basis}", wrong)
