"""Find the documents that a text file of document ids names. Only the column `id` of each shard is read."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Offsets, portion_bounds
from shardsmith.core.errors import ConfigError, some_of
from shardsmith.dataset.damage import check_reads, explain_damage, open_parquet
from shardsmith.dataset.drop_list import first_sequences
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import Shard
from shardsmith.formats import FORMATS
from shardsmith.formats.base import File
from shardsmith.storage import for_each

# Each search builds a hash table of the wanted ids, so it covers at least this many stored ids.
_SEARCHED_AT_ONCE = 1 << 20
# White space and invisible characters. Joining files leaves byte order marks, and pasting leaves zero-width spaces.
_BLANK = r"[\s\v\x85\pZ\p{Cf}]"
# What stands around an id in a line of CSV or JSON, before a comment, or after a spreadsheet made it a decimal.
_AROUND_AN_ID = r"""\.0+\b|\s+#.*|\s*[,;\t|"'\[\]{}]\s*"""
# An output's ids are taken for titles if more than this share of them hold a space. A few paths may hold one too.
_TITLE_SHARE = 0.1
_FORM = "Give a UTF-8 text file with one document id on each line, or a drop list."
_STORED = pa.schema({"id": pa.large_string(), "origin": pa.int64(), "sequence": pa.int64()})


class Takedown(NamedTuple):
    sequences: list[Offsets]
    """For each output, the first sequence of each document that is named."""
    missing_ids: list[str]
    notes: list[str]


def find_takedowns(file: File, outputs: Sequence[DatasetReader]) -> Takedown:
    """A line names the documents whose id is that line, or else those whose id is the line without outer blanks."""
    lines = _read_lines(file)
    trimmed = pc.replace_substring_regex(lines, f"^{_BLANK}+|{_BLANK}+$", "")
    numbers = np.flatnonzero(np.asarray(pc.not_equal(trimmed, "")))
    lines, trimmed = lines.take(numbers), trimmed.take(numbers)
    if not len(lines):
        return Takedown([np.empty(0, np.int64) for _ in outputs], [], [f"{file.location} holds no id."])
    parts = pc.split_pattern_regex(trimmed, _AROUND_AN_ID)
    words = pc.split_pattern_regex(trimmed, f"{_AROUND_AN_ID}|{_BLANK}+")
    candidates = pc.unique(pa.concat_arrays([lines, trimmed, parts.flatten(), words.flatten()]))
    hits, without_ids, with_titles = _search(outputs, candidates)
    if len(without_ids) == len(outputs):
        raise ConfigError(
            f"{file.location} lists document ids, but no document of {some_of(without_ids, 3)} has one. "
            "Name the column that holds the ids with `shardsmith run --id-column`, then pack again."
        )
    stored = pc.unique(hits["id"])
    wanted = pc.if_else(pc.is_in(lines, stored), lines, trimmed)
    is_missing = pc.invert(pc.is_in(wanted, stored))
    missing_lines = numbers[np.asarray(is_missing)]
    _refuse_extra_text(file, missing_lines, parts.filter(is_missing), stored)
    # Where ids are titles, "New York" may well be an id of another corpus, although "York" is one of this corpus.
    plain_ids = hits["id"].filter(~np.isin(hits["origin"].to_numpy(), with_titles))
    _refuse_extra_text(file, missing_lines, words.filter(is_missing), pc.unique(plain_ids))
    hits = hits.filter(pc.is_in(hits["id"], wanted))
    origins, sequences = hits["origin"].to_numpy(), hits["sequence"].to_numpy()
    notes = [
        f"No document of {folder} has an id, so {file.location} cannot name any of them." for folder in without_ids
    ]
    missing = pc.unique(wanted.filter(is_missing)).to_pylist()
    return Takedown([sequences[origins == origin] for origin in range(len(outputs))], missing, notes)


def _read_lines(file: File) -> pa.Array:
    try:
        text = (file.location.read() or b"").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Line {line:,} of {file.location} is not UTF-8. {_FORM}") from None
    if "\0" in text:
        raise ConfigError(f"{file.location} holds NUL bytes, as UTF-16 and binary files do. {_FORM}")
    return pc.split_pattern_regex(pa.array([text], pa.large_string()), r"\r\n|\r|\n").flatten()


def _refuse_extra_text(file: File, numbers: Offsets, parts: pa.Array, stored: pa.Array) -> None:
    """Refuse a line that is no id but holds one, since the pack would keep a document that was meant to go."""
    words = parts.flatten()
    is_id = pc.and_(pc.is_in(words, stored), pc.not_equal(words, ""))
    if (first := pc.index(is_id, True).as_py()) >= 0:
        line = numbers[pc.list_parent_indices(parts)[first].as_py()] + 1
        raise ConfigError(
            f"Line {line:,} of {file.location} is not a document id, but it holds the id {words[first].as_py()!r}. "
            "Write each id alone on its line, without quotes, separators, decimals or comments."
        )


def _search(outputs: Sequence[DatasetReader], ids: pa.Array) -> tuple[pa.Table, list[str], list[int]]:
    """Return the documents with one of these ids, the outputs without any id, and those whose ids are titles."""
    hits, without_ids, with_titles = [_STORED.empty_table()], [], []
    for origin, output in enumerate(outputs):
        with_id = with_space = 0
        for documents in _read_ids(output, origin, max(_SEARCHED_AT_ONCE, len(ids))):
            with_id += len(documents) - documents["id"].null_count
            with_space += pc.sum(pc.match_substring(documents["id"], " "), min_count=0).as_py()
            hits.append(documents.filter(pc.is_in(documents["id"], ids)))
        if not with_id:
            without_ids.append(str(output.folder))
        if with_space > _TITLE_SHARE * with_id:
            with_titles.append(origin)
    return pa.concat_tables(hits), without_ids, with_titles


def _read_ids(output: DatasetReader, origin: int, sequences: int) -> Iterator[pa.Table]:
    """Yield the id and the place of every document, from shards with about this many sequences at a time."""
    firsts = first_sequences(output.manifest)
    shards = list(zip(output.manifest.shards, firsts.tolist(), strict=False))
    for start, stop in itertools.pairwise(portion_bounds(firsts, sequences).tolist()):
        yield pa.concat_tables(for_each(partial(_read_shard, output, origin), shards[start:stop], [output.folder]))


def _read_shard(output: DatasetReader, origin: int, shard: tuple[Shard, int]) -> pa.Table:
    file, first_sequence = output.input(shard[0]), shard[1]
    role = "provenance" if FORMATS[output.head.recipe.format].is_flat else "data"
    with explain_damage(file), open_parquet(check_reads(file).files[role]) as parquet:
        names = [name for name in ("id", "piece") if name in parquet.schema_arrow.names]
        if "id" not in names:
            return _STORED.empty_table()
        rows = parquet.read(names, use_threads=False)
    starts = np.flatnonzero(rows["piece"].to_numpy() == 0) if "piece" in names else np.arange(len(rows))
    return pa.table([rows["id"].take(starts), np.full(len(starts), origin), starts + first_sequence], schema=_STORED)
