"""`show`: documents with their tokens, or rejects by reason."""

from typing import NoReturn

import attrs

from shardsmith.config.commands import ShowConfig
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.core.inherited import inherits
from shardsmith.core.metadata import NO_METADATA
from shardsmith.dataset.damage import explain_damage
from shardsmith.dataset.reader import DatasetReader, IncompleteOutput
from shardsmith.dataset.schema import Manifest, Record
from shardsmith.dataset.writer import stored_metadata
from shardsmith.storage import Location
from shardsmith.viewing.choosing import build_query, choose, resolve_sources
from shardsmith.viewing.drop_entries import show_drop_list
from shardsmith.viewing.escaping import counted
from shardsmith.viewing.excerpts import build_excerpt
from shardsmith.viewing.inherited_sources import stored_sources
from shardsmith.viewing.records import committed_records, latest_records, output_folder
from shardsmith.viewing.rejects import list_rejects, search_rejects
from shardsmith.viewing.token_text import TokenDecoder
from shardsmith.viewing.training_steps import TrainingSteps
from shardsmith.viewing.views import Reason, Showing

_OF_SHARDS = ("shard", "offset", "random", "step", "global_batch")
# For each option, the options that would choose something else to show.
_CONFLICTS = {
    "rejects": _OF_SHARDS,
    "reason": _OF_SHARDS,
    "step": ("shard", "offset", "source", "row", "id", "random"),
    "offset": ("source", "row", "id", "random"),
    "row": ("id", "random"),
    "id": ("random",),
}


def show(config: ShowConfig) -> Showing:
    if (entries := show_drop_list(config)) is not None:
        return entries
    _refuse_conflicts(config)
    folder = output_folder(config)
    result = Showing(path=str(folder), color=config.color)
    if config.rejects or config.reason is not None:
        _add_rejects(result, folder, config)
    else:
        _add_documents(result, DatasetReader(folder), config)
    return result


def _refuse_conflicts(config: ShowConfig) -> None:
    # Row 0 is given, though it equals False.
    given = {
        name for name, value in attrs.asdict(config).items() if value is not None and value is not False and value != []
    }
    for name, others in _CONFLICTS.items():
        for other in others:
            if {name, other} <= given:
                raise ConfigError(
                    f"--{name} and --{other.replace('_', '-')} choose different things to show. Drop one."
                )


def _add_documents(result: Showing, output: DatasetReader, config: ShowConfig) -> None:
    manifest = output.manifest
    steps = TrainingSteps(output, config) if config.global_batch else None
    if steps and config.step is not None:
        result.documents, summary = steps.list_documents(config.step, config.count, config.max_tokens)
        result.notes, result.masked, result.pad = [summary], manifest.masked, manifest.special_tokens.pad.text
        return
    known = dict.fromkeys(each.source for each in manifest.inputs)
    has_inherited = inherits(manifest.recipe.metadata)
    if has_inherited and (config.source or config.row is not None):
        known = stored_sources(output.folder, [*manifest.shards, *manifest.rejects])
    sources = resolve_sources(config.source, known)
    if config.row is not None and not sources and config.shard is None:
        if len(known) > 1:
            raise ConfigError(
                f"The output has {len(known):,} sources, so --row needs a --source: {some_of(map(repr, known), 5)}."
            )
        sources = list(known)
    if chosen := choose(output, config, sources):
        decoder = TokenDecoder(output)
        for each in chosen:
            with explain_damage(each.shard.file):
                result.documents.append(build_excerpt(each, manifest, decoder, config.max_tokens))
                result.documents[-1].steps = steps.find_steps(each) if steps else None
        result.masked, result.pad = manifest.masked, manifest.special_tokens.pad.text
        return
    if manifest.rejects and config.shard is None:
        result.rejects = _rejects(output.folder, committed_records(output), config, sources, has_inherited)
    if not result.rejects:
        _refuse_unmatched(manifest, config, sources)
    result.notes = ["No document was kept from what was asked for, as it was rejected."]


def _refuse_unmatched(manifest: Manifest, config: ShowConfig, sources: list[str]) -> NoReturn:
    row, whose = config.row, some_of(map(repr, sources), 3)
    rows = max((each.rows for each in manifest.inputs if each.source in sources), default=None)
    # A packed output does not know how many rows its sources had.
    if rows is not None and rows <= (row or 0) and not manifest.origins:
        remedy = f"Give a --row from 0 to {rows - 1}." if rows else "Choose another --source."
        raise ConfigError(f"There is no row {row or 0} in {whose}, which has {counted(rows, 'row')}. {remedy}")
    asked = {f"is from {whose}": sources, f"is from row {row}": row is not None}
    asked |= {f"has the id {config.id!r}": config.id is not None}
    where, remedy = "the output", "Check the spelling."
    if config.shard is not None:
        where, remedy = "that shard", "Drop --shard to search them all."
    elif manifest.origins:
        remedy = _packed_rejects(manifest)
    raise ConfigError(f"No document of {where} {' and '.join(words for words in asked if asked[words])}. {remedy}")


def _packed_rejects(manifest: Manifest) -> str:
    return f"Rejects stay in the outputs that were packed: {some_of((each.path for each in manifest.origins), 3)}."


def _add_rejects(result: Showing, folder: Location, config: ShowConfig) -> None:
    try:
        output = DatasetReader(folder)
    except IncompleteOutput:
        output = None
    if output and output.head.origins:
        result.notes = [_packed_rejects(output.manifest)]
        return
    records, is_complete = latest_records(folder, output)
    if not is_complete:
        result.notes.append("The last run did not complete the output. Its rejects are included, as far as it got.")
    reasons = sorted({name for record in records for name in record.counts.rejects})
    if (reason := config.reason) is not None and reason not in reasons:
        hint = did_you_mean(reason, reasons) or f" The output's reasons are: {some_of(reasons, 20)}."
        raise ConfigError(f"No row was rejected as {reason!r}.{hint}")
    known = dict.fromkeys(member.source for record in records for member in record.members)
    has_inherited = (config.row is not None or bool(config.source)) and inherits(stored_metadata(folder) or NO_METADATA)
    if has_inherited:
        known = stored_sources(folder, [file for record in records for file in (*record.shards, *record.rejects)])
    result.rejects = _rejects(folder, records, config, resolve_sources(config.source, known), has_inherited)
    if not result.rejects and (config.row is not None or config.id is not None):
        name = "id" if config.row is None else "row"
        raise ConfigError(f"No reject has that --{name}. Drop --rejects and --reason to look among the documents.")
    if not result.rejects:
        result.notes.append("No such row was rejected." if reasons else "No row was rejected.")


def _rejects(
    folder: Location, records: list[Record], config: ShowConfig, sources: list[str], has_inherited: bool
) -> list[Reason]:
    """The records narrow the search, unless the rejects have sources and rows that they inherited."""
    row, reason = config.row, config.reason
    records = [record for record in records if reason is None or reason in record.counts.rejects]
    if not has_inherited:
        records = [
            record
            for record in records
            if (not sources or any(member.source in sources for member in record.members))
            and (row is None or 0 <= row - record.first_row < record.counts.rows)
        ]
    mixes_sources = has_inherited or any(record.group for record in records)
    if query := build_query(config, sources if mixes_sources else []):
        return search_rejects(folder, records, {**query, "reason": [reason]} if reason else query, config.most_shown)
    return list_rejects(folder, records, config.most_shown, reason)
