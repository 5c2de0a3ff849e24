"""The flow for one unit: read, encode, check and repair, write. Both executors run exactly this."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import numpy as np

from shardsmith._version import __version__
from shardsmith.batch import Batch, Ledger, raw_bytes
from shardsmith.errors import DataError
from shardsmith.execution.plan import Unit
from shardsmith.inputs.reading import read
from shardsmith.output.publish import UnitWriter
from shardsmith.output.schema import FORMAT_VERSION, Record
from shardsmith.output.store import as_json
from shardsmith.recipe import Recipe
from shardsmith.result import Counts
from shardsmith.rules.roundtrip import check_roundtrip
from shardsmith.rules.text import screen
from shardsmith.rules.tokens import check_inside, check_range, frame
from shardsmith.storage import Location
from shardsmith.tokenizer.encoder import Encoder

Advance = Callable[[int, int], None]
"""Told how many more stored bytes were read, and how many more tokens were made."""


@cache
def libraries() -> dict[str, str]:
    return {"shardsmith": __version__} | {name: version(name) for name in ("tokenizers", "tiktoken", "pyarrow")}


@dataclass(frozen=True)
class Job:
    """What every worker is sent once."""

    encoder: Encoder
    recipe: Recipe
    output: Location
    libraries: dict[str, str]


@dataclass(frozen=True)
class Unreadable:
    source: str
    cause: str


Outcome = Record | Unreadable
Executor = Callable[[Job, list[Unit], Advance], Generator[Outcome]]
"""Runs `process` on every unit, and yields the outcomes in any order."""


def documents(job: Job, unit: Unit, ledger: Ledger) -> Iterator[tuple[int, Batch, float]]:
    """For each batch: the rows read, the proven and framed documents, and the share of the unit done."""
    encoder, recipe = job.encoder, job.recipe
    vocabulary = encoder.vocabulary
    for rows, share in read(unit.file, unit.layout, unit.part, recipe.max_document_bytes):
        batch = screen(rows, recipe.max_document_bytes, ledger)
        batch = encoder.encode(batch, ledger)
        batch = check_range(batch, vocabulary.size, vocabulary.gaps, ledger)
        batch = check_roundtrip(batch, encoder.backend, vocabulary, recipe.max_unknown_share, ledger)
        batch = check_inside(batch, encoder.forbidden, ledger)
        batch = frame(batch, recipe.bos_id, recipe.eos_id, ledger)
        ledger.repaired("special_kept_as_text", batch.rows["spells_special"].to_numpy(zero_copy_only=False))
        yield len(rows), batch, share


def process(job: Job, unit: Unit, advance: Advance) -> Outcome:
    """Publish a unit's shards and rejects, then its record. Doing so twice gives the same files."""
    ledger = Ledger()
    counts = Counts()
    histogram = np.zeros(40, np.int64)
    reported = 0
    try:
        with UnitWriter(job.output, unit.file.source, job.recipe, ledger) as writer:
            for rows, batch, share in documents(job, unit, ledger):
                writer.write(batch)
                _count(counts, rows, batch, job.encoder)
                histogram += np.bincount(np.log2(batch.lengths).astype(np.intp), minlength=len(histogram))
                position = int(share * unit.part.size)
                advance(position - reported, len(batch.ids))
                reported = position
            writer.finish()
    except DataError as error:
        return Unreadable(unit.file.source, str(error))
    advance(unit.part.size - reported, 0)
    counts.rejected = ledger.rejects.total()
    counts.rejects, counts.repairs = dict(ledger.rejects), dict(ledger.repairs)
    if counts.rows != sum(shard.documents for shard in writer.shards) + counts.rejected:
        raise AssertionError(f"rows of {unit.file.source} are unaccounted for: {counts}")
    record = Record(
        format_version=FORMAT_VERSION,
        recipe=job.recipe.digest(),
        source=unit.file.source,
        fingerprint=unit.file.stat.fingerprint,
        tail=unit.layout.tail,
        part=unit.index,
        parts=unit.of,
        first_row=unit.part.first_row,
        text_column=unit.layout.columns.text,
        has_id=writer.has_id,
        libraries=libraries(),
        counts=counts,
        length_histogram=np.trim_zeros(histogram, "b").tolist(),
        shards=writer.shards,
        rejects=writer.rejects,
    )
    (job.output / record.path).write(as_json(record))
    return record


def _count(counts: Counts, rows: int, batch: Batch, encoder: Encoder) -> None:
    counts.rows += rows
    counts.kept += len(batch)
    counts.tokens += len(batch.ids)
    counts.text_bytes += len(raw_bytes(batch.rows["text"])[0])
    counts.normalized += batch.rows["exact"].false_count
    counts.unknown_tokens += len(batch.positions(encoder.unknown))
