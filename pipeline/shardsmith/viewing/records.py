"""Find the records from which `show` and `report` take their counts."""

from collections import defaultdict
from contextlib import suppress

from shardsmith.config.groups import InputConfig
from shardsmith.core.errors import UNDECODABLE, ConfigError, DataError
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import (
    RECIPE_FILE,
    RECORD_FOLDER,
    RECORDS,
    Manifest,
    RecipeFile,
    Record,
    RecordsFile,
    decode,
)
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.storage import Location


def output_folder(config: InputConfig) -> Location:
    if len(config.inputs) > 1:
        raise ConfigError(f"{len(config.inputs):,} outputs are named, but only one can be shown at a time. Give one.")
    return Location.of(config.inputs[0], config.input_storage_options)


def committed_records(output: DatasetReader) -> list[Record]:
    """Return the manifest's records, in its order. That usually takes one request and no listing."""
    manifest, bundle = output.manifest, output.folder / RECORDS
    with suppress(*UNDECODABLE):
        if _add_up_to(records := decode(bundle.read() or b"", RecordsFile, bundle).records, manifest):
            return records
    # A run died between writing the copy and the manifest, or the copy was lost.
    by_path = {
        file.path: record
        for record in DatasetWriter(output.folder, manifest.recipe, read_only=True).records()
        for file in record.files
    }
    listed = (by_path.get(file.path) for file in (*manifest.shards, *manifest.rejects))
    if not _add_up_to(records := list({id(record): record for record in listed if record}.values()), manifest):
        raise DataError(
            f"The records in {output.folder} do not add up to its manifest. Run the command that made it again."
        )
    return records


def _add_up_to(records: list[Record], manifest: Manifest) -> bool:
    shards = [shard for record in records for shard in record.shards]
    rejects = {file.path for record in records for file in record.rejects}
    return shards == manifest.shards and rejects == {file.path for file in manifest.rejects}


def latest_records(folder: Location, output: DatasetReader | None) -> tuple[list[Record], bool]:
    """Return each source's newest records, even from a failed run, and whether the manifest has them all."""
    committed = committed_records(output) if output else []
    known = {record.path for record in committed}
    if output and {path[len(folder.path) :].lstrip("/") for path in (folder / RECORD_FOLDER).files()} <= known:
        return committed, True
    try:
        recipe = decode((folder / RECIPE_FILE).read() or b"", RecipeFile, folder / RECIPE_FILE).recipe
    except UNDECODABLE:
        raise DataError(f"{folder / RECIPE_FILE} is missing or damaged. Restore it.") from None
    pending = [
        record
        for record in DatasetWriter(folder, recipe, read_only=True).records()
        if record.files and record.path not in known
    ]
    versions: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in committed + sorted(pending, key=lambda record: (record.source, record.part)):
        versions[record.source, record.fingerprint].append(record)
    # A file that was mended and read again has records of each version until a run completes. The newest counts.
    holders = defaultdict(list)
    for version, parts in versions.items():
        for member in parts[0].members:
            holders[member.source].append(version)
    outdated = set()
    for rivals in {tuple(found) for found in holders.values() if len(found) > 1}:
        outdated.update(sorted(rivals, key=lambda version: (folder / versions[version][0].path).modified())[:-1])
    records = [record for version, parts in versions.items() if version not in outdated for record in parts]
    return records, bool(output) and not pending
