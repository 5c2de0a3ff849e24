"""`report`: one HTML page about an output, from its records."""

import msgspec

from shardsmith.config.commands import ReportConfig
from shardsmith.core.errors import ConfigError
from shardsmith.dataset.folder_check import broken_files, stray_files
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import FOLDERS
from shardsmith.storage import Location
from shardsmith.viewing import figures, notes
from shardsmith.viewing.records import committed_records, output_folder
from shardsmith.viewing.rejects import list_rejects
from shardsmith.viewing.views import Report

_EXAMPLES = 3


def report(config: ReportConfig) -> Report:
    folder = output_folder(config)
    output = DatasetReader(folder)
    target = Location.of(config.output, config.output_storage_options)
    _refuse_target(target, folder)
    manifest, records = output.manifest, committed_records(output)
    spread = figures.spread(records)
    broken = [file.path for file in broken_files(output)]
    result = Report(
        path=str(folder),
        page=str(target),
        verdict="damaged" if broken else "complete",
        notes=notes.notes(manifest, spread, broken, stray_files(output)),
        counts=manifest.counts,
        shards=len(manifest.shards),
        outliers=spread.outliers,
    )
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
