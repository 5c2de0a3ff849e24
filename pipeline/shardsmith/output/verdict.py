"""Whether a run's records may become a manifest, and the manifest that they make."""

import itertools
from collections import defaultdict

from shardsmith.errors import DataError, tally
from shardsmith.inputs.listing import InputFile
from shardsmith.options import Settings
from shardsmith.output.schema import FORMAT_VERSION, Asked, Input, Manifest, Parent, Record
from shardsmith.output.store import Store
from shardsmith.recipe import Recipe
from shardsmith.result import Counts, total
from shardsmith.tokenizer.backend import id_bits
from shardsmith.tokenizer.encoder import Encoder


def _by_source(records: list[Record]) -> dict[str, Counts]:
    groups = itertools.groupby(records, lambda record: record.source)
    return {source: total(record.counts for record in group) for source, group in groups}


def refuse_unreadable(unreadable: dict[str, str]) -> None:
    if unreadable:
        lines = [f"  {source}: {cause}" for source, cause in sorted(unreadable.items())]
        more = [f"  and {len(lines) - 20:,} more, which --json lists"] if len(lines) > 20 else []
        heading = (
            f"{len(lines):,} input file(s) cannot be read. Mend them, or leave them out with a glob, and run again."
        )
        raise DataError("\n".join([heading, *lines[:20], *more]))


def refuse_rejects(records: list[Record], store: Store, settings: Settings) -> None:
    """Refuse to complete an output whose rejects point at a fault in the data or the tokenizer."""
    look = f"See {store.folder / 'rejects'} for each row's cause."
    result = total(record.counts for record in records)
    if "text_mismatch" in result.rejects:
        look += " If the ids were cut, or made from more than the text, add --truncated-at or --ignore-text."
    if not result.kept:
        raise DataError(
            f"No document was kept: {tally(result.rejects)}. {look}" if result.rows else "The input has no rows."
        )
    # Work that no manifest has accepted yet counts as this run's, so a plain rerun fails again.
    committed = store.manifest.inputs if store.manifest else []
    accepted = {(old.source, old.fingerprint, old.tail) for old in committed}
    new = _by_source([record for record in records if (record.source, record.fingerprint, record.tail) not in accepted])
    most_rows, most_share = settings["max_reject_rows"], settings["max_reject_share"]
    for name, counts in [*new.items(), ("this run", total(new.values()))]:
        faulty = counts.rejected - counts.rejects.get("empty", 0)
        if faulty > most_rows and faulty > most_share * counts.rows:
            raise DataError(
                f"Too many rejects in {name}: {faulty:,} of {counts.rows:,} rows ({tally(counts.rejects)}), over both "
                f"{most_rows:,} rows and {most_share * 100:g}%. {look} Mend the data or the tokenizer; or, to accept "
                "the loss, run again with a higher --max-reject-share."
            )


def build_manifest(
    files: list[InputFile], records: list[Record], recipe: Recipe, encoder: Encoder, asked: Asked, parent: Parent | None
) -> Manifest:
    """The records must be in input order."""
    counts = _by_source(records)
    tails = {record.source: record.tail for record in records}
    versions = defaultdict(set)
    for record in records:
        for library, version in record.libraries.items():
            versions[library].add(version)
    size = encoder.backend.size
    return Manifest(
        format_version=FORMAT_VERSION,
        recipe=recipe,
        asked=asked,
        parent=parent,
        tokenizer=encoder.spec.name,
        special_tokens=encoder.spec.special,
        vocabulary_size=size,
        id_bits=id_bits(size),
        masked=any(record.masked for record in records),
        chat=next((record.chat for record in records if record.chat), None),
        libraries={library: ", ".join(sorted(used)) for library, used in versions.items()},
        counts=total(counts.values()),
        conversations=sum(shard.documents for record in records for shard in record.shards if shard.chat),
        inputs=[
            Input(
                source=file.source,
                root=file.root,
                prefix=file.prefix,
                fingerprint=file.fingerprint,
                place=file.place,
                tail=tails[file.source],
                rows=counts[file.source].rows,
                kept=counts[file.source].kept,
                tokens=counts[file.source].tokens,
            )
            for file in files
        ],
        shards=[shard for record in records for shard in record.shards],
        rejects=[file for record in records for file in record.rejects],
        repairs=[file for record in records for file in record.repairs],
    )
