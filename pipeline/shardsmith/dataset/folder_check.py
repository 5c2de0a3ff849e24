"""Compare the files in an output's folder with its manifest, without reading the shards."""

import posixpath
import re

from shardsmith.dataset.damage import check_sums, damaged, open_parquet
from shardsmith.dataset.reader import RERUN, DatasetReader, miscounted
from shardsmith.dataset.schema import MANIFEST, PENDING, SHARD_FOLDER, SHARDS, StoredFile
from shardsmith.formats import FORMATS
from shardsmith.formats.base import File, ShardFault
from shardsmith.storage import for_each

_SHARD_SUFFIXES = tuple(suffix for each in FORMATS.values() for suffix in (each.suffix, *each.side_suffixes))


def broken_files(output: DatasetReader) -> list[StoredFile]:
    """Return the files that the manifest lists, and that are missing or have another size."""
    manifest = output.manifest
    listed = [*manifest.shard_files, *manifest.block_lists, *manifest.rejects, *manifest.repairs]
    return [file for file in listed if not output.has(file)]


def stray_files(output: DatasetReader) -> list[str]:
    """Return the files that the manifest does not list, but that a glob or a recursive reader would find."""
    unlisted = output.listing.keys() - {file.path for file in output.manifest.shard_files}
    return sorted(path for path in unlisted if path.startswith(f"{SHARDS}/") and _may_be_read(output, path))


def _may_be_read(output: DatasetReader, path: str) -> bool:
    is_likely = bool(re.fullmatch(SHARD_FOLDER, posixpath.dirname(path))) or path.endswith(_SHARD_SUFFIXES)
    file = File(output.folder / path, output.listing[path])
    return FORMATS[output.head.recipe.format].reads_stray(path, file, is_likely)


def folder_faults(output: DatasetReader) -> list[tuple[str, ShardFault]]:
    """Return each fault with the path of its file."""
    found = []
    for file in broken_files(output):
        if stat := output.listing.get(file.path):
            cause = f"it has {stat.size:,} bytes, and the manifest lists {file.bytes:,}"
            found.append((file.path, damaged(cause, "wrong_size")))
        else:
            found.append((file.path, damaged("the manifest lists it, but it is not there", "missing_shard")))
    for path in stray_files(output):
        cause = "the manifest does not list it, but a trainer that globs would read it"
        found.append((path, ShardFault("stray_shard", cause, "Move it away, or finish the run that wrote it.")))
    # A guide that lists the shards names each wherever it is. The other trainers read the folder `shards/`.
    if not FORMATS[output.head.recipe.format].check_guide:
        cause = "a run was interrupted before it moved this shard into shards/, where the trainer looks"
        pending = [shard.path for shard in output.manifest.shards if shard.path.startswith(f"{PENDING}/")]
        found += [(path, ShardFault("incomplete", cause, RERUN)) for path in pending]
    return found + _log_faults(output) + [(MANIFEST, fault) for fault in output.count_faults()]


def _log_faults(output: DatasetReader) -> list[tuple[str, ShardFault]]:
    def count_rows(file: StoredFile) -> int | ShardFault:
        log = output.input(file)
        try:
            check_sums(log)
            with open_parquet(log.files["data"]) as parquet:
                return int(parquet.metadata.num_rows)
        except ShardFault as fault:
            return fault

    manifest, found = output.manifest, []
    repairs = sum(manifest.counts.repairs.values()) if manifest.recipe.token_rows else 0
    for name, counted in ("rejects", manifest.counts.rejected), ("repairs", repairs):
        listed = getattr(manifest, name)
        files = list(filter(output.has, listed))
        rows = for_each(count_rows, files, [output.folder])
        found += [(file.path, row) for file, row in zip(files, rows, strict=True) if isinstance(row, ShardFault)]
        numbers = [number for number in rows if isinstance(number, int)]
        if len(numbers) == len(listed) and sum(numbers) != counted:
            found.append((MANIFEST, miscounted(f"it counts {counted:,} {name}, but lists {sum(numbers):,}")))
    return found
