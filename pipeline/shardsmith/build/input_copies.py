"""Refuse inputs of which one is a copy of another, before any work.

Cheap signs name the suspects, and only their first documents are read and compared.
"""

import itertools
import posixpath
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import replace

import xxhash

from shardsmith.build.plan import Plan
from shardsmith.core.batch import Batch
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.ledger import Ledger
from shardsmith.dataset.schema import SHARDS, is_ours
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.kinds import DATA_SUFFIX, TAR, kind_by_name
from shardsmith.sources.layout import ReadOptions
from shardsmith.sources.reading import probe, read
from shardsmith.steps.text import decode_utf8, drop_unparsed
from shardsmith.storage import for_each

_COMPARED_DOCUMENTS = 1000
# The reader then skips a line of over 64 MiB, whose copies in memory would take gigabytes.
_LONGEST_COMPARED = 8 << 20
_COMPARED_BYTES = 64 << 20
# An older or edited copy shares this much of its start, if that is too many documents to agree by chance.
_NEAR_COPY_SHARE, _NEAR_COPY_DOCUMENTS = 0.9, 100
# Unrelated files share a weak sign now and then. If a whole folder is a copy, a few of its files will show that.
_READING_LONG_ROWS = threading.Lock()
_WEAK_SUSPECTS = 32
# The codec in `x.snappy.parquet`, and the count in `x-00000-of-00004.parquet`.
_NAME_DETAILS = re.compile(r"\.(snappy|gzip|lz4|brotli)$|-of-\d+.*")

_Group = list[InputFile]


def refuse_copies(files: list[InputFile], plan: Plan, wanted: ReadOptions) -> None:
    """Files with fewer than two documents are exempt, since equal short documents are no mistake of the inputs."""
    counts = plan.finished.by_source
    pending = {unit.file.source for unit in plan.units if unit.of > 1 or unit.part.rows not in (0, 1)}
    files = [f for f in files if f.source in pending or (f.source in counts and counts[f.source].kept > 1)]
    _refuse_merged(files, pending, wanted)
    _refuse_extracted(files, pending, plan, wanted)
    tails = {source: tail for source, (_, tail) in plan.finished.versions.items()}
    tails |= {unit.file.source: unit.layout.tail for unit in plan.units}
    sketches = plan.finished.sketches | {unit.file.source: unit.part.sketch for unit in plan.units if not unit.index}
    strong = [
        *_grouped((tails[file.source], file) for file in files),
        *_grouped((_stem(file.source), file) for file in files),
    ]
    new = pending - plan.unchanged
    # When another output redoes a group, most of the group's documents pass into a shard of a new name.
    for group in *strong, *_grouped((_shard_folder(file.source), file) for file in files):
        _refuse_renamed(group, new)
    by_name = _grouped((_stem(posixpath.basename(file.source)), file) for file in files)
    weak = [
        _grouped((sketches.get(file.source) or None, file) for file in files),
        [group for group in by_name if len({posixpath.basename(file.source) for file in group}) > 1],
    ]

    # Finished files are compared again only if their counts are equal, so that a rerun reads nothing.
    for group in strong:
        if pending.isdisjoint(file.source for file in group):
            for alike in _grouped((counts[file.source].tokens, file) for file in group):
                _compare(alike, wanted)
        else:
            _compare(group, wanted)
    for groups in weak:
        with_new_files = [group for group in groups if not pending.isdisjoint(file.source for file in group)]
        for group in with_new_files[:_WEAK_SUSPECTS]:
            _compare(sorted(group, key=lambda file: file.source not in pending)[:_WEAK_SUSPECTS], wanted)


def _refuse_merged(files: _Group, pending: set[str], wanted: ReadOptions) -> None:
    """Refuse a file that is as large as all the others together, if it starts with the rows of one of them."""
    present = sorted((file for file in files if not file.former_place), key=lambda file: file.stat.size)
    if len(present) < 3 or not pending or 2 * present[-1].stat.size != sum(file.stat.size for file in present):
        return
    start = _hash_start(present[-1], wanted)
    for part in sorted(present[:-1], key=lambda file: file.source)[:_WEAK_SUSPECTS]:
        if len(hashes := _hash_start(part, wanted)) > 1 and hashes <= start:
            raise ConfigError(
                f"{present[-1].location} seems to be merged from the other inputs, such as {part.location}, whose "
                "documents would be trained twice. Leave out that file or its parts, or add --allow-duplicates."
            )


def _refuse_extracted(files: _Group, pending: set[str], plan: Plan, wanted: ReadOptions) -> None:
    """Refuse an archive whose first member also lies among the inputs as a file."""
    present = [file for file in files if not file.former_place]
    known = {unit.file.source: unit.layout.archive for unit in plan.units}
    archives = [file for file in present if known.get(file.source) or kind_by_name(file.source) == TAR]
    if not (archives and pending) or len(archives) == len(present):
        return
    by_name = {(posixpath.basename(file.source), file.stat.size): file for file in present}
    has_new_files = not pending <= {file.source for file in archives}

    def find_copy(archive: InputFile) -> InputFile | None:
        with suppress(DataError):
            contents = known.get(archive.source) or (probe(archive, wanted)[0].archive if has_new_files else None)
            name, size = contents.first if contents and contents.first else ("", 0)
            if file := by_name.get((posixpath.basename(name), size)):
                hashes = _hash_start(file, wanted)
                return file if len(hashes) > 1 and hashes <= _hash_start(archive, wanted) else None
        return None

    for archive, file in zip(
        archives, for_each(find_copy, archives, (each.location for each in archives)), strict=True
    ):
        if file:
            raise ConfigError(
                f"{file.location} seems to be extracted from {archive.location}, whose documents would be trained "
                "twice. Leave out the archive or its files, or add --allow-duplicates."
            )


def _stem(name: str) -> str:
    return _NAME_DETAILS.sub("", DATA_SUFFIX.sub("", name))


def _shard_folder(source: str) -> str | None:
    """Return the folder of a shard that shardsmith wrote, or None for any other file."""
    folder, name = posixpath.split(source)
    return folder if is_ours(f"{SHARDS}/{name}") else None


def _grouped(keyed: Iterable[tuple[Hashable, InputFile]]) -> list[_Group]:
    """Return the groups of two or more files that share a key. The key None matches nothing."""
    groups: dict[Hashable, _Group] = defaultdict(list)
    for key, file in keyed:
        if key is not None:
            groups[key].append(file)
    return [group for group in groups.values() if len(group) > 1]


def _refuse_renamed(group: _Group, new_sources: set[str]) -> None:
    """Refuse a new file that looks like a missing one. The rows cannot be compared, so the likeness must do."""
    gone = next((file for file in group if file.former_place), None)
    new = next((file for file in group if file.source in new_sources), None)
    if gone and new:
        raise ConfigError(
            f"{new.location} seems to be a copy of the missing input {gone.source}, whose shards --keep-missing would "
            "keep too. If it was renamed, run once with --prune instead; or add --allow-duplicates to keep both."
        )


def _compare(group: _Group, wanted: ReadOptions) -> None:
    files = [file for file in group if not file.former_place]
    if len(files) < 2:
        return
    starts = for_each(lambda file: _hash_start(file, wanted), files, (file.location for file in files))
    first_holder: dict[int, int] = {}
    equal: dict[frozenset[int], int] = {}
    for number, hashes in enumerate(starts):
        shared = Counter(first_holder[each] for each in hashes if each in first_holder)
        other = equal.setdefault(hashes, number)
        if other == number and shared:
            other = shared.most_common(1)[0][0]
        count, most = len(hashes & starts[other]), max(len(hashes), len(starts[other]))
        if other != number and (count == most > 1 or count >= max(_NEAR_COPY_SHARE * most, _NEAR_COPY_DOCUMENTS)):
            raise ConfigError(
                f"{files[other].location} and {files[number].location} hold the same documents ({count:,} of the "
                f"first {most:,}), which would be trained twice. Leave one out, or add --allow-duplicates."
            )
        first_holder |= {each: number for each in hashes if each not in first_holder}


def _hash_start(file: InputFile, wanted: ReadOptions) -> frozenset[int]:
    """Hash the first documents of a file, without its broken rows. An unreadable file is left for the run to report."""
    hashes, size = set(), 0
    with suppress(DataError, UnicodeDecodeError), closing(_documents(file, wanted)) as documents:
        for document in itertools.islice(filter(None, documents), _COMPARED_DOCUMENTS):
            hashes.add(xxhash.xxh3_64_intdigest(document))
            if (size := size + len(document)) > _COMPARED_BYTES:
                break
    return frozenset(hashes)


def _documents(file: InputFile, wanted: ReadOptions) -> Generator[bytes | None]:
    layout, parts = probe(file, wanted)
    if parts[0].has_long_rows:
        wanted = replace(wanted, max_bytes=min(wanted.max_bytes, _LONGEST_COMPARED))
    with _READING_LONG_ROWS if parts[0].has_long_rows else nullcontext():
        for part in parts:
            for batch, _ in read(file, layout, part, wanted):
                batch = drop_unparsed(batch, Ledger())
                yield from _rows_as_bytes(decode_utf8(batch, Ledger()) if batch.has("text") else batch)


def _rows_as_bytes(batch: Batch) -> Iterator[bytes | None]:
    column = next(filter(batch.has, ["input_ids", "chat", "text"]), None)
    for row in range(len(batch)):
        value = batch.rows[column][row].as_py() if column else batch.sequence(row).astype("<i8").tobytes()
        if isinstance(value, bytes | None):
            yield value
        else:
            yield (value if isinstance(value, str) else repr(value)).encode()
