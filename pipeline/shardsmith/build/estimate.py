"""A dry run's figures: send the first batch of a few units through the real pipeline, and scale up."""

import math
import tempfile

from shardsmith.build.sink import WriteTask
from shardsmith.build.units import Unit
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.core.results import Estimate, total
from shardsmith.dataset.shard_writer import UnitWriter
from shardsmith.storage import Location

_UNITS = 12


def estimate(task: WriteTask, units: list[Unit]) -> Estimate:
    size = sum(unit.size for unit in units)
    sampled = 0.0
    ledger = Ledger()
    rows = tokens = shard_bytes = 0
    with tempfile.TemporaryDirectory() as scratch:
        for unit in units[:: max(math.ceil(len(units) / _UNITS), 1)]:
            try:
                share, unit_rows, writer = _sample(task, unit, Location.of(scratch), ledger)
            except DataError:
                continue
            sampled += share * unit.size
            rows += unit_rows
            tokens += sum(shard.tokens for shard in writer.shards)
            shard_bytes += sum(file.bytes for shard in writer.shards for file in shard.files)
    scale = size / sampled if sampled else 0
    parts = [member.part for unit in units for member in unit.members]
    known = [part.rows for part in parts if part.rows is not None]
    rows = sum(known) if len(known) == len(parts) else round(rows * scale)
    rejects = {reason: round(count * scale) for reason, count in total(ledger.tally.counts().values()).rejects.items()}
    return Estimate(len(units), size, rows, round(tokens * scale), round(shard_bytes * scale), rejects)


def _sample(task: WriteTask, unit: Unit, scratch: Location, ledger: Ledger) -> tuple[float, int, UnitWriter]:
    share, rows = 1.0, 0
    with UnitWriter(scratch, [member.file.source for member in unit.members], task.spec, ledger) as writer:
        if first := next(task.pipeline.run(unit, ledger), None):
            read, batch, share = first
            rows = len(read)
            writer.write(batch)
        writer.finish()
    return share, rows, writer
