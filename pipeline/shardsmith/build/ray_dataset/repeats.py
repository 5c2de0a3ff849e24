"""Equal blocks have one name. A dataset that holds one twice, as a union with itself does, keeps it twice."""

from collections.abc import Iterator

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.inherited import swap_places
from shardsmith.core.ledger import Ledger
from shardsmith.dataset.reader import as_input
from shardsmith.dataset.schema import Record
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.dataset.shard_writer import UnitWriter, publish_record
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.formats.base import ShardSpec


def write_repeats(
    names: list[tuple[str, str]], dataset: DatasetWriter, tokenizer: str, stages: bool
) -> Iterator[Record]:
    """Write each finished source of these pairs again, under the other name."""
    output, recipe, wanted = dataset.folder, dataset.recipe, {first for first, _ in names}
    firsts = {record.source: record for record in dataset.records() if record.source in wanted}
    for name, source in names:
        first, ledger = firsts[name], Ledger()
        with UnitWriter(output, [source], ShardSpec(recipe, tokenizer, first.masked), ledger, stages) as writer:
            for file in first.rejects:
                rejects = pq.read_table(pa.BufferReader((output / file.path).read_range(0, file.bytes)))
                ledger.carry(swap_places(rejects).set_column(0, "source", pa.repeat(source, len(rejects))))
            for shard in first.shards:
                for documents in ShardReader(as_input(output, dataset.located(shard)), recipe).documents():
                    writer.write(documents.with_column("source", pa.repeat(source, len(documents))))
            writer.finish()
        for shard in writer.shards:
            shard.chat = first.shards[0].chat
        record = msgspec.structs.replace(first, source=source, shards=writer.shards, rejects=writer.logs["rejects"])
        publish_record(output, record)
        yield record
