"""The drop list: one Parquet file that names documents to leave out, each with its reason and its evidence.

An entry finds its document by `output_digest`, `output_index` and `sequence`. The columns `output`, `source`, `row`
and `id` are for people, since two documents can agree in all of them.
"""

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.core.batch import Offsets, offsets_of
from shardsmith.core.digests import digest
from shardsmith.core.errors import UNDECODABLE, ConfigError, ShardsmithError
from shardsmith.core.lazy import lazy
from shardsmith.core.redaction import redact, redact_url
from shardsmith.dataset.reader import DatasetReader, overlap
from shardsmith.dataset.schema import FORMAT_VERSION, Manifest, Versioned, decode
from shardsmith.formats.base import File
from shardsmith.storage import Location

Reason = Literal["exact_duplicate", "near_duplicate", "contaminated", "repeated_span"]

ENTRY = pa.schema(
    {
        "output": pa.string(),  # The path that the output had when the list was made.
        "source": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),
        "reason": pa.string(),
        "tokens": pa.int64(),  # The document's length.
        "similarity": pa.float64(),  # From 0 to 1.
        # The match is the copy that is kept, or else a benchmark's item, whose file is the `match_source`.
        "match_output": pa.string(),
        "match_source": pa.string(),
        "match_row": pa.int64(),
        "match_id": pa.string(),
        "match_field": pa.string(),
        "match_text": pa.string(),
        # The span is `ids[span_start:span_end]` of the whole document, with its BOS.
        "span_start": pa.int64(),
        "span_end": pa.int64(),
        "span_text": pa.string(),
        "period": pa.int32(),  # The number of tokens that repeat throughout the span.
        "output_index": pa.int32(),  # The output's place among the inputs of the command, which tells copies apart.
        "output_digest": pa.string(),
        "sequence": pa.int64(),  # The document's first piece is `open_dataset(output)[sequence]`.
        "match_output_index": pa.int32(),
        "match_output_digest": pa.string(),
        "match_sequence": pa.int64(),
    }
)

_FILE_IN_FOLDER = "drops.parquet"
_HEADER_KEY = b"shardsmith.drop_list"
_REQUIRED = ("source", "row", "reason", "output_index", "sequence")
_OUTPUT_COLUMNS = ("output_index", "output", "output_digest")
_GROUP_ROWS, _GROUP_BYTES = 1 << 16, 16 << 20
_BUFFER_BYTES = 1 << 16
_MAKE_AGAIN = "Run the command that made it again."


class ListedOutput(msgspec.Struct, frozen=True, order=True):
    """An output that a drop list was made for."""

    index: int
    path: str
    digest: str


class Header(Versioned, kw_only=True):
    """How a drop list was made. It is stored as JSON in the metadata of the Parquet file."""

    command: str
    settings: dict[str, Any]
    outputs: list[ListedOutput]


def content_digest(manifest: Manifest) -> str:
    """Identify an output's documents and their order, wherever the output lies. A shard's name covers its content."""
    return digest(msgspec.json.encode([posixpath.basename(shard.path) for shard in manifest.shards]))


def first_sequences(manifest: Manifest) -> Offsets:
    """Return the number, in the whole output, of each shard's first sequence, followed by the number of sequences."""
    return offsets_of([shard.sequences for shard in manifest.shards])


def choose_file(
    url: str, options: Mapping[str, Any] | None, outputs: Sequence[DatasetReader], command: str
) -> Location:
    """Return the file that a command will write its drop list to. Call this before any work, since it may refuse.

    The file has the very name that was given. If that names a folder, the list is the only file in the folder.
    """
    target = Location.of_output(url, options)
    for output in outputs:
        if overlap(target, output.folder):
            raise ConfigError(
                f"The drop list {target} overlaps {output.folder}, which stays as it is. Name a file outside it."
            )
    if url.endswith("/") or target.is_folder():
        folder, target = target, target / _FILE_IN_FOLDER
        if _find_other_file(folder):
            raise ConfigError(f"The folder {folder} holds other files. Name a file, such as {target}.")
    existing = target.files().get(target.path)
    if existing and existing.size:
        header = DropList(File(target, existing)).header if is_parquet(File(target, existing)) else None
        if header is None:
            raise ConfigError(f"{target} exists, and is not a drop list that shardsmith wrote. Choose another name.")
        if header.command != command:
            raise ConfigError(f"{target} is the drop list of `{header.command}`. Choose another name, or remove it.")
    return target


def _find_other_file(folder: Location) -> str | None:
    """Return the name of a file that lies in a folder beside its drop list, and is not hidden."""
    for path, _ in folder.walk():
        below = path[len(folder.path.rstrip("/")) :]
        if below != f"/{_FILE_IN_FOLDER}" and "/." not in below:
            return below.lstrip("/")
    return None


def write_drop_list(
    target: Location,
    entries: Iterable[pa.Table | pa.RecordBatch],
    outputs: Sequence[DatasetReader],
    command: str,
    settings: Mapping[str, Any],
) -> int:
    """Write a drop list that appears whole or not at all, and return the number of its entries.

    Each table has `output_index`, `sequence`, `source`, `row` and `reason`, and any other columns of `ENTRY`.
    The paths and digests of outputs are filled in here. The bytes do not depend on how the entries are batched,
    unless they hold much text.
    """
    listed = [ListedOutput(at, str(each.folder), content_digest(each.manifest)) for at, each in enumerate(outputs)]
    header = Header(format_version=FORMAT_VERSION, command=command, settings=_redacted(settings), outputs=listed)
    schema = ENTRY.with_metadata({_HEADER_KEY: msgspec.json.encode(header)})
    count = 0
    with target.parent.spool() as scratch:
        with target.parent.spooling():
            writer = pq.ParquetWriter(scratch, schema, compression="zstd", write_page_checksum=True)
        try:
            for group in _row_groups(_complete(table, listed) for table in entries if len(table)):
                with target.parent.spooling():
                    writer.write_table(group)
                count += len(group)
            with target.parent.spooling():
                writer.close()
        finally:
            # After a full disk, closing fails too, and would hide the first error.
            with suppress(OSError, pa.ArrowException, ShardsmithError):
                writer.close()
        target.publish(scratch)
    return count


def _redacted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value


def _complete(entries: pa.Table | pa.RecordBatch, listed: list[ListedOutput]) -> pa.Table:
    """Give entries every column, and check that none of them names the copy that is kept."""
    if unknown := set(entries.schema.names) - set(ENTRY.names):
        raise AssertionError(f"a drop list has no columns {sorted(unknown)}")
    columns = {field.name: pa.nulls(len(entries), field.type) for field in ENTRY}
    columns |= {name: entries[name].cast(ENTRY.field(name).type) for name in entries.schema.names}
    if lacking := [name for name in _REQUIRED if columns[name].null_count]:
        raise AssertionError(f"entries of a drop list lack their {lacking}")
    for prefix in "", "match_":
        indices = columns[f"{prefix}output_index"]
        columns[f"{prefix}output"] = pa.array([each.path for each in listed]).take(indices)
        columns[f"{prefix}output_digest"] = pa.array([each.digest for each in listed]).take(indices)
    same_place = [pc.equal(columns[name], columns[f"match_{name}"]) for name in ("output_index", "sequence")]
    if pc.any(pc.and_(*same_place)).as_py():
        raise AssertionError("an entry of a drop list names the copy that is kept")
    files = pc.unique(columns["match_source"]).drop_null()
    public = pa.array(map(redact_url, files.to_pylist()), pa.string())
    columns["match_source"] = public.take(pc.index_in(columns["match_source"], files))
    return pa.table(columns, ENTRY)


def _row_groups(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        held.append(table)
        rows, size = rows + len(table), size + table["match_text"].nbytes + table["span_text"].nbytes
        while rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            joined = pa.concat_tables(held)
            yield joined.slice(0, _GROUP_ROWS).combine_chunks()
            held = [joined.slice(_GROUP_ROWS)]
            rows, size = len(held[0]), 0
    if rows:
        yield pa.concat_tables(held).combine_chunks()


def find_file(location: Location) -> File | None:
    """Return the file at a location, or the drop list in the folder there, or None if there is neither."""
    is_folder = location.is_folder()
    file = location / _FILE_IN_FOLDER if is_folder else location
    if (stat := file.files().get(file.path)) is None:
        return None
    # The other file may be a list too, whose documents would stay in the pack.
    if is_folder and (other := _find_other_file(location)):
        raise ConfigError(
            f"The folder {location} holds {other} beside {_FILE_IN_FOLDER}. Name each file that you mean, "
            f"such as {file}."
        )
    return File(file, stat)


def is_parquet(file: File) -> bool:
    return file.head(4) == b"PAR1"


class DropList:
    """Reads a drop list. Its rows may have been filtered or joined with those of another list, by any tool."""

    def __init__(self, file: File) -> None:
        self.file = file
        with self._open() as parquet:
            self._footer, self._schema = parquet.metadata, parquet.schema_arrow

    def __len__(self) -> int:
        return int(self._footer.num_rows)

    @property
    def has_its_columns(self) -> bool:
        """Whether the file is meant as a drop list, and is not some other Parquet file."""
        return "output_digest" in self._schema.names

    @lazy
    def header(self) -> Header | None:
        """It is None if the list was saved by a tool that drops the metadata of a Parquet file."""
        if (stored := (self._schema.metadata or {}).get(_HEADER_KEY)) is None:
            return None
        try:
            return decode(stored, Header, self.file.location)
        except UNDECODABLE as error:
            raise self._damaged(error) from None

    @lazy
    def outputs(self) -> list[ListedOutput]:
        """The outputs that the list was made for, in the order of the command that made it."""
        found = set(self.header.outputs if self.header else [])
        for names in _OUTPUT_COLUMNS, [f"match_{name}" for name in _OUTPUT_COLUMNS]:
            for entries in self.read(names):
                distinct = pa.table(entries).drop_null().group_by(names, use_threads=False).aggregate([])
                found.update(ListedOutput(*(row[name] for name in names)) for row in distinct.to_pylist())
        return sorted(found)

    def read(self, names: Sequence[str] = tuple(ENTRY.names)) -> Iterator[pa.RecordBatch]:
        """Yield these columns of the entries, with the types of `ENTRY`. A missing column of evidence is null."""
        required = dict.fromkeys([*_REQUIRED, *_OUTPUT_COLUMNS])
        if missing := [name for name in required if name not in self._schema.names]:
            raise ConfigError(
                f"{self.file.location} is not a drop list: it lacks the column(s) {', '.join(missing)}. Give a list "
                "from `dedup`, `decontaminate` or `verify`. If you filter a list, keep all of its columns."
            )
        stored = [name for name in names if name in self._schema.names]
        with self._open() as parquet:
            for batch in parquet.iter_batches(_GROUP_ROWS, columns=stored, use_threads=False):
                if empty := [name for name in stored if name in required and batch[name].null_count]:
                    raise self._damaged(f"an entry has no {empty[0]}")
                columns = {name: batch[name] if name in stored else pa.nulls(len(batch)) for name in names}
                yield pa.record_batch({name: values.cast(ENTRY.field(name).type) for name, values in columns.items()})

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.file.location.open(self.file.size, _BUFFER_BYTES) as stream:
                yield pq.ParquetFile(stream, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> ConfigError:
        words = " ".join(str(cause).split())[:120]
        return ConfigError(f"The drop list {self.file.location} is damaged ({words}). {_MAKE_AGAIN}")
