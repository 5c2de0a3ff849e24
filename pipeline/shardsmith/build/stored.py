"""Units whose documents come from stored shards, and not from their input files."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.build.units import Unit
from shardsmith.core.batch import Batch
from shardsmith.core.inherited import swap_places
from shardsmith.core.recipe import Recipe
from shardsmith.core.tally import row_keys
from shardsmith.dataset.damage import check_sums
from shardsmith.dataset.schema import Member, Record
from shardsmith.dataset.shard_reader import BLOCK_TOKENS, ShardReader
from shardsmith.sources.columns import Columns
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part
from shardsmith.sources.reading import Layout


@dataclass(frozen=True)
class StoredRecord:
    """A finished unit, with its files."""

    record: Record
    shards: list[InputFile]
    rejects: list[InputFile]
    repairs: list[InputFile]


@dataclass(frozen=True)
class StoredUnit(Unit):
    """What a finished unit holds of one input file. The members of one record are grouped again as they were."""

    stored: StoredRecord
    member: Member

    @classmethod
    def of_member(cls, file: InputFile, stored: StoredRecord, member: Member) -> "StoredUnit":
        record = stored.record
        columns = Columns(member.text_column, None, chat={"messages": ""} if record.chat else {})
        layout = Layout(member.input_format, columns, member.tail, None, record.masked)
        size = sum(shard.bytes for shard in record.shards) * member.counts.tokens // max(record.counts.tokens, 1)
        part = Part(size, record.first_row, member.counts.rows, sketch=member.sketch or "")
        return cls(file, layout, part, record.part, record.parts, stored, member)

    def may_join(self, other: Unit) -> bool:
        return isinstance(other, StoredUnit) and other.stored is self.stored

    @property
    def weight(self) -> int:
        return 0

    @property
    def stored_members(self) -> list[Member]:
        return [unit.member for unit in self.members if isinstance(unit, StoredUnit)]

    def documents(self, recipe: Recipe) -> Iterator[tuple[Batch, float]]:
        """Yield the stored documents with keys for rows. Each batch comes with about the share that is then read."""
        names, shards = self._names(), self.stored.shards
        for number, file in enumerate(shards):
            reader = ShardReader.checked(file, recipe)
            # A Parquet row group may hold more than a batch should.
            for batch in (part for documents in reader.documents() for part in documents.portions(BLOCK_TOKENS)):
                share = (number + (batch.rows["sequence"][-1].as_py() + 1) / reader.sequences) / len(shards)
                places = pc.index_in(batch.rows["source"], names)
                if places.null_count:
                    batch = batch.filter(np.array(places.is_valid(), bool))
                if len(batch):
                    yield batch.with_column("row", _keys(places.drop_null(), batch.rows["row"])), share

    def read_log(self, files: list[InputFile]) -> Iterator[pa.Table]:
        """Yield the stored rejects or repairs, with keys for rows."""
        for file in files:
            check_sums(file)
            log = swap_places(pq.read_table(pa.BufferReader(file.files["data"].head(file.stat.size))))
            places = pc.index_in(log["source"], self._names())
            log = log.filter(places.is_valid())
            yield log.set_column(log.schema.get_field_index("row"), "row", _keys(places.drop_null(), log["row"]))

    def _names(self) -> pa.Array:
        return pa.array([member.source for member in self.stored_members])


def _keys(places: pa.Array, rows: pa.Array) -> pa.Array:
    return pa.array(row_keys(places.to_numpy().astype(np.int64), rows.to_numpy()))
