"""Refuse inputs of which one is a copy of another, before any work.

Cheap signs name the suspects, and only their documents are read and compared.
"""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress

from shardsmith.batch import Batch
from shardsmith.digests import Checksum
from shardsmith.errors import ConfigError, DataError
from shardsmith.execution.plan import Plan
from shardsmith.inputs.layout import Wanted
from shardsmith.inputs.listing import DATA_SUFFIX, InputFile
from shardsmith.inputs.reading import probe, read
from shardsmith.storage import for_each

_FIRST_DOCUMENTS = 16
# Two files that agree this far repeat so much that the rest no longer matters.
_MOST_BYTES = 256 << 20
# Folders of different formats often number their files alike. If one is a conversion of the other, a few will show it.
_NAMES_ACROSS_FOLDERS = 16


def refuse_copies(files: list[InputFile], plan: Plan, wanted: Wanted) -> None:
    """Files with fewer than two documents are exempt, since equal short documents are no mistake of the inputs."""
    pending = {unit.file.source for unit in plan.units}
    counts = plan.finished.by_source
    files = [
        file for file in files if file.source in pending or (file.source in counts and counts[file.source].kept > 1)
    ]
    for group in _same_bytes(files, plan):
        gone = next((file for file in group if file.former_place), None)
        there = next((file for file in group if not file.former_place), None)
        if gone and there:
            raise ConfigError(
                f"{there.location} is a copy of the missing input {gone.source}, whose shards --keep-missing would "
                "keep too. If it was renamed, run once with --prune instead; or add --allow-duplicates to keep both."
            )
    present = [file for file in files if not file.former_place]
    for group in *_same_bytes(present, plan), *_same_start(plan), *_same_name(present):
        if pending.isdisjoint(file.source for file in group):
            groups = _grouped([(counts[file.source].tokens, file) for file in group])
        else:
            groups = [group]
        for most in _FIRST_DOCUMENTS, None:
            groups = [alike for suspects in groups for alike in _same_documents(suspects, wanted, most)]
        if groups:
            raise ConfigError(
                f"{groups[0][0].location} and {groups[0][1].location} hold the same documents, which would be trained "
                "twice. Leave one out, or add --allow-duplicates if that is meant."
            )


def _grouped(keyed: list[tuple[Hashable, InputFile]]) -> list[list[InputFile]]:
    """Return the groups of two or more files that share a key. The key None matches nothing."""
    groups: dict[Hashable, dict[str, InputFile]] = defaultdict(dict)
    for key, file in keyed:
        if key is not None:
            groups[key][file.source] = file
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def _same_bytes(files: list[InputFile], plan: Plan) -> list[list[InputFile]]:
    tails: dict[str, str | None] = {source: tail for source, (_, tail) in plan.finished.versions.items()}
    for unit in plan.units:
        is_single = unit.of == 1 and unit.part.rows is not None and unit.part.rows < 2
        tails[unit.file.source] = None if is_single else unit.layout.tail
    return _grouped([(tails[file.source], file) for file in files])


def _same_start(plan: Plan) -> list[list[InputFile]]:
    """Group JSON Lines by their first lines, and Parquet by its name and its footer. Compression changes neither."""
    keyed: list[tuple[Hashable, InputFile]] = []
    for unit in plan.units:
        if unit.part.first_lines:
            keyed.append((unit.part.first_lines, unit.file))
        elif unit.part.text_bytes and not unit.index:
            name = DATA_SUFFIX.sub("", posixpath.basename(unit.file.source)).partition(".")[0]
            keyed.append(((name, unit.part.rows, unit.part.text_bytes), unit.file))
    return _grouped(keyed)


def _same_name(files: list[InputFile]) -> list[list[InputFile]]:
    """Group files whose names differ only in their format or compression."""
    beside = _grouped([(DATA_SUFFIX.sub("", file.location.path), file) for file in files])
    anywhere = _grouped([(DATA_SUFFIX.sub("", posixpath.basename(file.source)), file) for file in files])
    mixed = [group for group in anywhere if len({posixpath.basename(file.source) for file in group}) > 1]
    return beside + [group[:_NAMES_ACROSS_FOLDERS] for group in mixed[:_NAMES_ACROSS_FOLDERS]]


def _same_documents(files: list[InputFile], wanted: Wanted, most: int | None) -> list[list[InputFile]]:
    """Group the files by their first `most` documents."""
    # The first two files of a group are enough to refuse it, and they are nearly always copies.
    if most is None and len(files) > 2 and (first := _same_documents(files[:2], wanted, most)):
        return first
    digests = for_each(lambda file: _digest(file, wanted, most), files, (file.location for file in files))
    return _grouped(list(zip(digests, files, strict=True)))


def _digest(file: InputFile, wanted: Wanted, most: int | None) -> str | None:
    """Return None for a file that has fewer than two documents, or that the run will report as unreadable."""
    state, count, size = Checksum(), 0, 0
    with suppress(DataError, UnicodeDecodeError):
        for document in itertools.islice(filter(None, _documents(file, wanted)), most):
            state.add(b"%d " % len(document))
            state.add(document)
            count, size = count + 1, size + len(document)
            if size > _MOST_BYTES:
                break
        return str(state) if count > 1 else None
    return None


def _documents(file: InputFile, wanted: Wanted) -> Iterator[bytes | None]:
    layout, parts = probe(file, wanted)
    for part in parts:
        for batch, _ in read(file, layout, part, wanted):
            yield from _rows_as_bytes(batch)


def _rows_as_bytes(batch: Batch) -> Iterator[bytes | None]:
    column = next(filter(batch.has, ["input_ids", "chat", "text"]), None)
    for row in range(len(batch)):
        value = batch.rows[column][row].as_py() if column else batch.sequence(row).astype("<i8").tobytes()
        yield value if isinstance(value, bytes | None) else repr(value).encode()
