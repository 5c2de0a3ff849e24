"""`report`: write one HTML page about an output, from its records and its kept columns."""

from collections import Counter

import msgspec

from shardsmith.config.commands import ReportConfig
from shardsmith.core.errors import ConfigError, some_of, tally
from shardsmith.dataset.folder_check import broken_files, stray_files
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import FOLDERS, Manifest, Record
from shardsmith.storage import Location
from shardsmith.viewing import figures
from shardsmith.viewing.column_counts import MOST_VALUES, choose_columns, count_values
from shardsmith.viewing.escaping import counted, percent
from shardsmith.viewing.records import committed_records, output_folder
from shardsmith.viewing.rejects import list_rejects
from shardsmith.viewing.views import Report

_EXAMPLES = 3
# The default of --max-reject-share.
_LOST_SHARE = 0.05


def report(config: ReportConfig) -> Report:
    folder = output_folder(config)
    output = DatasetReader(folder)
    target = Location.of_output(config.output, config.output_storage_options)
    _refuse_target(target, folder)
    manifest, records = output.manifest, committed_records(output)
    spread = figures.spread(records)
    broken = [file.path for file in broken_files(output)]
    result = Report(
        path=str(folder),
        page=str(target),
        verdict="damaged" if broken else "complete",
        notes=_notes(manifest, records, spread, broken, stray_files(output)),
        counts=manifest.counts,
        shards=len(manifest.shards),
        outliers=spread.outliers,
        mixture=manifest.mixture or None,
    )
    columns = choose_columns(manifest.recipe.metadata, config.by)
    if not broken:
        for name, counts in count_values(output, columns, None if config.by else MOST_VALUES).items():
            ranked = counts.ranked()
            result.tokens_by_column[name] = {value: counts.tokens[value] for value in ranked}
            result.documents_by_column[name] = {value: counts.documents[value] for value in ranked}
    # A damaged output still gets its page, which says so.
    lost = set(broken)
    readable = [
        msgspec.structs.replace(record, rejects=[file for file in record.rejects if file.path not in lost])
        for record in records
        if record.rejects
    ]
    rejects = list_rejects(folder, readable, _EXAMPLES)
    # Matplotlib loads only once there is something to draw.
    from shardsmith.viewing.page import render

    target.write(render(result, manifest, records, spread, rejects))
    return result


def _refuse_target(target: Location, folder: Location) -> None:
    """Accept only the name of a page, so that a slip after -o cannot replace an input or a file of the output."""
    if not target.path.lower().endswith((".html", ".htm")) or target.is_folder():
        raise ConfigError(f"{target} is not a name for a page. Give -o a file that ends in .html.")
    target.files()  # It refuses a missing bucket, which some servers would create.
    parent = target.at(target.parent.path or "/")
    for name in FOLDERS:
        if f"{parent.real_path()}/".startswith(f"{(folder / name).real_path()}/"):
            raise ConfigError(
                f"{target} would lie among the output's own files, where its readers would meet it. "
                f"Choose another place, such as {folder / 'report.html'}."
            )


def _notes(
    manifest: Manifest, records: list[Record], spread: figures.Spread, broken: list[str], strays: list[str]
) -> list[str]:
    """Say which files differ from the manifest, and then what else is worth a look."""
    counts, found = manifest.counts, []
    # A filtered row is not lost.
    wanted = Counter({each.source: each.rows for each in manifest.inputs})
    for member in (member for record in records for member in record.members):
        wanted[member.source] -= member.counts.filtered
    if broken:
        found.append(
            f"Missing, or of another size than the manifest lists: {counted(len(broken), 'file')} "
            f"({some_of(broken, 2)}). Run the command that made the output again."
        )
    if strays:
        found.append(
            f"Not in the manifest, but read by a trainer that globs: {counted(len(strays), 'file')} "
            f"({some_of(strays, 2)}). A later run may be under way, or have failed."
        )
    if faulty := {name: count for name, count in counts.rejects.items() if name != "empty"}:
        number = sum(faulty.values())
        found.append(
            f"Rejected, and not for being empty: {counted(number, 'row')}, {percent(number, counts.rows)} "
            f"({tally(faulty)})."
        )
    lossy = [each for each in manifest.inputs if each.kept < (1 - _LOST_SHARE) * wanted[each.source] or not each.rows]
    if lossy and len(manifest.inputs) > 1 and not manifest.origins:
        lossy.sort(key=lambda each: each.kept / max(wanted[each.source], 1))
        names = [f"{each.source} kept {each.kept:,} of {wanted[each.source]:,}" for each in lossy]
        found.append(
            f"Lost over {_LOST_SHARE:.0%} of their rows, or have none: {counted(len(lossy), 'source')} "
            f"({some_of(names, 2)})."
        )
    if spread.outliers:
        worst = spread.outliers[0]
        found.append(
            f"Unusual in {spread.measure}: {counted(len(spread.outliers), 'shard')}. The furthest is shard "
            f"{worst.place}, from {worst.source}, with {worst.value:,.2f} where the median is {spread.median:,.2f}."
        )
    if manifest.has_much_padding:
        pads = manifest.padding
        found.append(f"Padding, on which a trainer spends time: {percent(pads, pads + counts.tokens)} of the ids.")
    if counts.unknown_tokens:
        found.append(
            f"Text lost to the unknown token: {counted(counts.unknown_tokens, 'token')}, "
            f"{percent(counts.unknown_tokens, counts.tokens)}."
        )
    return found
