"""Tar input, plain or compressed. The archive is one input file, whose rows are those of its members in turn.

A compressed archive can only be read from its start. So the driver looks at its first members, and the worker that
reads it applies the rules for a folder as it goes: bystanders, splits and copies.
"""

import io
import itertools
import posixpath
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.core.columns import TAR_MEMBER, TAR_ROW
from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.metadata import unify
from shardsmith.sources import plain_text
from shardsmith.sources.bystanders import MAPPED_ROWS, Tier, family_of, find_doubt, is_marker, tier_of, tiers_to_read
from shardsmith.sources.columns import Columns, no_columns
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.kinds import KINDS, TAR, kind_of
from shardsmith.sources.layout import BATCH_BYTES, Part, ReadOptions, Rows
from shardsmith.sources.partitions import partition_in, partition_types, with_partition
from shardsmith.sources.splits import MemberSplits
from shardsmith.sources.tables import is_log_file
from shardsmith.sources.tar_members import Member, walk

BUFFER_BYTES = 8 << 20
_COLUMNS = pa.schema({TAR_MEMBER: pa.string(), TAR_ROW: pa.int64()})
_LOOK_AHEAD_MEMBERS, _LOOK_AHEAD_BYTES = 200, 2 << 20
_DEEPEST = 3
_MOST_TEXTS = 1 << 14
_EXTRACT = "Extract the archive, and name the files to read."


@dataclass(frozen=True)
class Contents:
    """What is known about the members of an archive."""

    tiers: frozenset[Tier]
    """The tiers that are read."""
    first: tuple[str, int] | None = None
    """The name and the size of the first member that is read."""
    passed_over: set[str] = field(default_factory=set, compare=False)
    """The members that are not read. Reading the archive fills this set."""


class _Entry(NamedTuple):
    name: str
    """The member's path. It starts with the names of any inner archives that hold it."""
    member: Member
    tier: Tier | None
    """None if it is no data, whatever lies beside it."""
    kind: str = ""


def probe(stream: io.BufferedReader, file: InputFile, options: ReadOptions) -> tuple[Columns, list[Part], Contents]:
    whole, tiers = Part(file.stat.size), _look_ahead(stream, file)
    with closing(_data_entries(stream, file, Contents(tiers))) as entries:
        for entry in filter(lambda entry: entry.member.size, entries):
            partition = options.partition | partition_in(entry.name)
            with naming(entry.name):
                columns, parts = KINDS[entry.kind].probe(entry.member.open(), replace(options, partition=partition))
            # Each member brings its own partition keys.
            columns = replace(columns, partition={})
            whole = replace(whole, sketch=parts[0].sketch, has_long_rows=parts[0].has_long_rows)
            return columns, [whole], Contents(tiers, (entry.name, entry.member.size))
    return no_columns(options), [whole], Contents(tiers)


def read_schema(stream: io.BufferedReader, file: InputFile, names: Sequence[str], sample_bytes: int) -> pa.Schema:
    schemas = [(file.source, _COLUMNS)]
    partitions = []
    with closing(_data_entries(stream, file, Contents(_look_ahead(stream, file)))) as entries:
        for entry in itertools.islice(entries, _LOOK_AHEAD_MEMBERS):
            schema = KINDS[entry.kind].read_schema(entry.member.open(), names, sample_bytes)
            # The other columns are listed too, though their types need not agree.
            wanted = {part for name in names for part in (name, name.partition(".")[0])}
            fields = [each if each.name in wanted else each.with_type(pa.null()) for each in schema]
            partitions.append(
                {key: value for key, value in partition_in(entry.name).items() if key not in schema.names}
            )
            schemas.append((f"{entry.name} in {file.location}", pa.schema(fields, schema.metadata)))
            if (sample_bytes := sample_bytes - entry.member.size) <= 0 or set(names) <= set(_COLUMNS.names):
                break
    return unify([*schemas, (f"the folders in {file.location}", pa.schema(partition_types(partitions)))])


def read(
    stream: io.BufferedReader, file: InputFile, columns: Columns, contents: Contents, options: ReadOptions
) -> Rows:
    """Read all rows. Those of small members are joined, since each batch has a fixed cost."""
    held: list[pa.RecordBatch] = []
    size = 0
    for rows in _member_rows(stream, file, columns, contents, options):
        if held and rows.schema != held[0].schema:
            yield pa.concat_batches(held), stream.tell() / file.stat.size
            held, size = [], 0
        held.append(rows)
        if (size := size + rows.nbytes) >= BATCH_BYTES * 3 // 4:
            yield held[0] if len(held) == 1 else pa.concat_batches(held), stream.tell() / file.stat.size
            held, size = [], 0
    if held:
        yield pa.concat_batches(held), 1.0


def open_members(stream: io.BufferedReader) -> Iterator[tuple[str, str, io.BufferedReader]]:
    """Yield the name, the kind and the content of each member that may be data, whatever its tier or its split."""
    for entry in _entries(stream):
        if entry.tier:
            yield entry.name, entry.kind, entry.member.open()


def _member_rows(
    stream: io.BufferedReader, file: InputFile, columns: Columns, contents: Contents, options: ReadOptions
) -> Iterator[pa.RecordBatch]:
    entries = _data_entries(stream, file, contents)
    starts: dict[str, str] = {}
    of_archive = options.partition
    for (is_text, partition), group in itertools.groupby(entries, lambda e: (e.kind == "text", partition_in(e.name))):
        options = replace(options, partition=of_archive | partition)
        if is_text:
            yield from _text_rows(group, options)
            continue
        for entry in group:
            row = 0
            with naming(entry.name):
                for rows in _rows_of(entry, columns, options):
                    if not (row or file.may_hold_copies):
                        _refuse_copy(rows, entry.name, starts, file)
                    names = pa.repeat(pa.scalar(entry.name, pa.string()), len(rows))
                    yield _with_places(rows, names, np.arange(row, row + len(rows)))
                    row += len(rows)


def _rows_of(entry: _Entry, first: Columns, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    kind = KINDS[entry.kind]
    columns, parts = kind.probe(entry.member.open(), options)
    for part in parts:
        # A kind with magic bytes is binary, and is not read in order.
        for rows, _ in kind.read(entry.member.open(is_last_pass=not kind.MAGIC), columns, part, options):
            if columns.needs_template != first.needs_template:
                raise DataError("the archive holds both text and conversations", _EXTRACT)
            if len(rows):
                yield with_partition(rows, columns.partition, options.metadata)


def _text_rows(entries: Iterator[_Entry], options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """Make one batch of many text files."""
    while True:
        names, documents, size = [], [], 0
        for entry in entries:
            with naming(entry.name):
                if entry.member.is_small:
                    documents.append(plain_text.document_in(entry.member.read(), options.max_bytes))
                else:
                    documents.append(plain_text.read_document(entry.member.open(is_last_pass=True), options.max_bytes))
            names.append(entry.name)
            if (size := size + len(documents[-1])) >= BATCH_BYTES or len(names) == _MOST_TEXTS:
                break
        if not names:
            return
        columns = plain_text.choose(options)
        rows = with_partition(plain_text.as_rows(documents, columns, options), columns.partition, options.metadata)
        yield _with_places(rows, pa.array(names, pa.string()), np.zeros(len(names), np.int64))


def _with_places(rows: pa.RecordBatch, members: pa.Array, numbers: object) -> pa.RecordBatch:
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    return pa.record_batch(columns | {TAR_MEMBER: members, TAR_ROW: pa.array(numbers)})


def _refuse_copy(rows: pa.RecordBatch, name: str, starts: dict[str, str], file: InputFile) -> None:
    """Raise if an earlier member started with the same batch of documents."""
    if len(rows) < 2 or "text" not in rows.schema.names or rows["text"].null_count == len(rows):
        return
    texts = [text for text in rows["text"].slice(0, 1000).to_pylist() if text]
    if len(texts) > 1 and (other := starts.setdefault(digest(b"\0".join(texts)), name)) != name:
        raise ConfigError(
            f"The members {other} and {name} of {file.location} hold the same documents, which would be trained "
            "twice. Extract the archive and leave one out, or add --allow-duplicates."
        )


def _look_ahead(stream: io.BufferedReader, file: InputFile) -> frozenset[Tier]:
    """Decide from the first members which tiers to read, and go back to the start."""
    present, splits = set(), MemberSplits(file)
    with closing(_entries(stream)) as entries:
        for number, entry in enumerate(entries):
            if entry.tier and entry.member.size and splits.wants(entry.name):
                present.add(entry.tier)
            is_far = number >= _LOOK_AHEAD_MEMBERS or (
                entry.member.end > _LOOK_AHEAD_BYTES and not entry.member.can_seek
            )
            if present & {Tier.SHARD, Tier.JSON_SHARD} or (present and is_far):
                break
    stream.seek(0)
    return tiers_to_read(present)


def _data_entries(stream: io.BufferedReader, file: InputFile, contents: Contents) -> Generator[_Entry]:
    """Yield the members to read. Raise as soon as it shows that they may not be what the user meant."""
    splits = MemberSplits(file)
    data: dict[str, int] = {}
    bystanders: dict[str, int] = {}
    for entry in _entries(stream):
        name, size = entry.name, entry.member.size
        if entry.tier is None or not splits.wants(name):
            contents.passed_over.add(name)
        elif entry.tier in contents.tiers:
            if name in data:
                raise DataError(f"it holds two versions of {name}", _EXTRACT)
            data[name] = size
            yield entry
        elif size and entry.tier < min(contents.tiers):
            raise DataError(f"it holds {name} after files of another kind, such as {next(iter(data), '')}", _EXTRACT)
        else:
            contents.passed_over.add(name)
            if entry.tier != Tier.DESCRIPTION and size:
                bystanders[name] = size
    splits.finish(reads_texts=Tier.TEXT in contents.tiers)
    families = set(map(family_of, data)) if bystanders else set()
    if stray := next((name for name in bystanders if family_of(name) in families), None):
        raise DataError(f"its member {stray} is named like the data, but is JSON of another form", _EXTRACT)
    if doubt := find_doubt(bystanders, data):
        raise DataError(f"it holds {doubt}, and it is not clear whether both are the corpus", _EXTRACT)


def _entries(stream: io.BufferedReader, prefix: str = "", depth: int = 0) -> Generator[_Entry]:
    for member in walk(stream, can_seek=not depth):
        name = prefix + member.name
        if is_log_file(member.name):
            raise DataError(
                f"it holds a table, whose log ({posixpath.dirname(name)}) says which files are live", _EXTRACT
            )
        if member.is_link or MAPPED_ROWS.fullmatch(f"/{name}") or is_marker(member.name, member.read_head):
            yield _Entry(name, member, None)
        elif (kind := kind_of(member.name, member.read_head())) != TAR:
            yield _Entry(name, member, tier_of(member.name, member.read_head), kind)
        elif depth < _DEEPEST:
            yield from _entries(member.open(is_last_pass=True), f"{name}/", depth + 1)
        else:
            raise DataError(f"its archives lie more than {_DEEPEST} deep in each other", _EXTRACT)


@contextmanager
def naming(member: str) -> Iterator[None]:
    """Let a `DataError` say which member it is about."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"its member {member} cannot be read: {error}") from None
