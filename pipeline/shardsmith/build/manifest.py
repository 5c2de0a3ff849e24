"""Decide whether a run's records may be committed, and build their manifest."""

from collections.abc import Mapping

from msgspec import UNSET

from shardsmith.config.groups import BudgetConfig
from shardsmith.core.errors import DataError, tally
from shardsmith.core.recipe import Recipe
from shardsmith.core.results import Counts, total
from shardsmith.dataset.budget import Account, Budget
from shardsmith.dataset.catalog import Records
from shardsmith.dataset.schema import FORMAT_VERSION, Input, Manifest, Parent, Shard, StoredFile, Table, UserOverrides
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.formats.base import id_bits
from shardsmith.sources.discovery import InputFile
from shardsmith.tokenizer.encoder import Encoder


def refuse_unreadable(unreadable: dict[str, str]) -> None:
    if unreadable:
        lines = [f"  {source}: {cause}" for source, cause in sorted(unreadable.items())]
        more = [f"  and {len(lines) - 20:,} more, which --json lists"] if len(lines) > 20 else []
        heading = (
            f"{len(lines):,} input file(s) cannot be read. Mend them, or leave them out with a glob, and run again."
        )
        raise DataError("\n".join([heading, *lines[:20], *more]))


def refuse_rejects(
    records: Records, store: DatasetWriter, accepted: Mapping[str, Account], config: BudgetConfig
) -> None:
    """Refuse to complete an output whose rejects point at a fault in the data or the tokenizer.

    `accepted` has the earlier versions of files that have changed, as the last manifest took them in.
    """
    look = f"See {store.folder / 'rejects'} for each row's cause."
    result = total(records.by_source.values())
    if "text_mismatch" in result.rejects:
        look += " If the ids were cut, or made from more than the text, add --truncated-at or --ignore-text."
    refuse_nothing_kept(result, look)
    if not result.rejected:
        return
    # Work that no manifest has accepted yet counts as this run's, so a plain rerun fails again.
    committed = store.manifest.inputs if store.manifest else []
    same = {old.source for old in committed if records.versions.get(old.source) == (old.fingerprint, old.tail)}
    sources = records.by_source.keys() - same
    # A new file without rejects counts only in the sums, and there may be one for each document.
    clean = {source for source in sources if not records.by_source[source].rejected and source not in accepted}
    new = {source: records.account(source) for source in sorted(sources - clean)}
    if clean:
        new[min(clean)] = Account(total(records.by_source[source] for source in clean))
    Budget(config.max_reject_rows, config.max_reject_share, look).enforce(new, accepted, "this run")


def refuse_nothing_kept(counts: Counts, look: str) -> None:
    if counts.rows and counts.filtered == counts.rows:
        raise DataError(f"The filters leave out all {counts.rows:,} rows. Loosen them.")
    if not counts.kept:
        raise DataError(
            f"No document was kept: {tally(counts.rejects)}. {look}" if counts.rows else "The input has no rows."
        )


def build_manifest(
    files: list[InputFile],
    records: Records,
    recipe: Recipe,
    encoder: Encoder,
    asked: UserOverrides,
    parent: Parent | None,
    tables: list[Table],
) -> Manifest:
    counts = records.by_source
    shards: list[Shard] = []
    rejects: list[StoredFile] = []
    repairs: list[StoredFile] = []
    for record in records:
        shards += record.shards
        rejects += record.rejects
        repairs += record.repairs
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
        masked=any(records.masked),
        chat=next(iter(records.chats), None),
        libraries={library: ", ".join(sorted(used)) for library, used in records.libraries.items()},
        counts=total(counts.values()),
        conversations=sum(shard.documents for shard in shards if shard.chat),
        tables=tables or UNSET,
        inputs=[
            Input(
                source=file.source,
                root=file.root,
                prefix=file.prefix,
                fingerprint=file.fingerprint,
                place=file.place,
                tail=records.versions[file.source][1],
                rows=counts[file.source].rows,
                kept=counts[file.source].kept,
                tokens=counts[file.source].tokens,
                split=file.split or UNSET,
                table=file.table or UNSET,
                partition=UNSET if file.partition is None else file.partition,
            )
            for file in files
        ],
        shards=shards,
        rejects=rejects,
        repairs=repairs,
    )
