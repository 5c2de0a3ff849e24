"""Read the evaluation files, and choose the texts that are telling enough to look for."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.config.commands import DecontaminateConfig
from shardsmith.contamination.escapes import join_spellings
from shardsmith.contamination.layout import SHORTEST_ITEM
from shardsmith.contamination.letters import LETTERS_PER_WORD, ItemLetters, sum_weights, weigh
from shardsmith.core.batch import Flags, Offsets, as_binary, raw_bytes
from shardsmith.core.errors import ConfigError, DataError, did_you_mean, some_of
from shardsmith.core.redaction import redact_url
from shardsmith.dataset.reader import is_output
from shardsmith.dataset.schema import RECIPE_FILE
from shardsmith.sources.discovery import InputFile, list_inputs
from shardsmith.sources.jsonl_lines import as_text
from shardsmith.sources.records import read_records
from shardsmith.sources.tables import TableFinder
from shardsmith.storage import Location
from shardsmith.words.folding import Folder, Style

_FIELD = pa.schema({"row": pa.int64(), "id": pa.string(), "field": pa.string(), "text": pa.large_string()})
_Field = tuple[int, str | None, str, bytes]
# Rows whose texts differ only in fields with such names are repeats of one row.
_KEY_FIELD = re.compile(r"(.*[._ -])?(u{0,2}id|idx|index|key|hash|fingerprint|try|trial|seed)", re.IGNORECASE)
_ID_NAMES = ("id", "task_id")
_STEP_ROWS = 2048
# The index takes about 18 bytes for each letter, in each process.
_MOST_LETTERS = 1 << 30
# An item needs this share of --min-words as different words, which rules out a row of zeros.
_DIFFERENT_SHARE = 0.7
# A whole field that recurs in so many rows of a file is an instruction or a stock answer. A long field may be a passage
# with several questions, so it must also be in a tenth of the rows, or in very many.
_STOCK_ROWS, _STOCK_SHARE, _MANY_ROWS = 5, 0.1, 50
_LONG_FIELD_LETTERS = 100
# A text that is its row's only item may be a question with a row for each choice, unless the row lists its choices.
_MOST_CHOICES = 10


@dataclass(frozen=True)
class Benchmark:
    """One evaluation file."""

    path: str
    rows: int
    fields: pa.Table
    """The `row`, `id`, `field`, `text` and folded `letters` of each field that is an item."""
    stock_texts: list[str]
    """The texts that recur in too many rows to be items."""


@dataclass(frozen=True)
class Items:
    """The items of all benchmarks. Fields that fold to the same letters are one item."""

    benchmarks: list[Benchmark]
    fields: pa.Table
    """The fields of all benchmarks, with the numbers of their `benchmark` and their `item`."""
    letters: ItemLetters
    ignored_files: list[str]
    """The files that lie among the evaluation files and were passed over, such as a README or a backup."""


def read_items(config: DecontaminateConfig, drop_list: Location) -> Items:
    """Read every evaluation file. Raise where a clean result would mean that nothing was looked for."""
    reader = _Reader(config)
    benchmarks: dict[str, Benchmark] = {}
    files_of_root: list[tuple[Location, list[str]]] = []
    ignored: list[str] = []
    for root in Location.of_all(config.against, config.input_storage_options):
        if root.is_folder() and is_output(root):
            raise ConfigError(
                f"--against takes every word after it, and {root} is an output of shardsmith. To search it, put it "
                "before --against. To use it as a benchmark, give the files that it was made from."
            )
        files, passed_over = list_inputs([root], None, RECIPE_FILE, None, TableFinder(), skips_bystanders=False)
        ignored += passed_over
        # An earlier list may lie among the evaluation files, and its evidence is no benchmark.
        files = [file for file in files if file.location.real_path() != drop_list.real_path()]
        files_of_root.append((root, [file.location.real_path() for file in files]))
        for file in files:
            if file.location.real_path() not in benchmarks:
                benchmarks[file.location.real_path()] = reader.read(file)
    reader.refuse_unknown_columns()
    for root, paths in files_of_root:
        _refuse_if_no_item(root, [benchmarks[path] for path in paths], config)
    return _combine(list(benchmarks.values()), ignored)


class _Reader:
    def __init__(self, config: DecontaminateConfig) -> None:
        self._columns, self._min_words = config.against_column, config.min_words
        self._words, self._letters = Folder(None, Style.WORDS), Folder(None, Style.LETTERS)
        self._is_chosen: dict[str, bool] = {}
        self._size = 0

    def read(self, file: InputFile) -> Benchmark:
        path, rows = redact_url(str(file.location)), 0
        tables = [self._keep_telling([])]
        contents: list[int] = []
        has_list: list[bool] = []
        try:
            records = read_records(file)
            while step := list(itertools.islice(records, _STEP_ROWS)):
                fields: list[_Field] = []
                for row, record in enumerate(step, rows):
                    texts = list(_walk_texts(record))
                    fields += self._list_fields(row, _find_id(record), texts)
                    contents.append(hash(tuple(text for field, text in texts if not _KEY_FIELD.fullmatch(field))))
                    has_list.append(len(dict(texts)) < len(texts))
                tables.append(self._keep_telling(fields))
                rows += len(step)
        except DataError as error:
            raise DataError(f"Cannot read the evaluation file {path}: {error}") from None
        telling = pa.concat_tables(tables).combine_chunks()
        kept, stock_texts = _remove_stock(telling, np.array(contents, np.int64), np.array(has_list, bool))
        return Benchmark(path, rows, kept, stock_texts)

    def refuse_unknown_columns(self) -> None:
        for name in self._columns:
            if not any(_is_within(field, name) for field in self._is_chosen):
                raise ConfigError(
                    f"No evaluation file has text in the column {name!r}.{did_you_mean(name, self._is_chosen)} "
                    f"Give --against-column some of these: {some_of(map(repr, self._is_chosen))}."
                )

    def _list_fields(self, row: int, id: str | None, texts: list[tuple[str, str]]) -> Iterator[_Field]:
        for field, text in texts:
            if field not in self._is_chosen:
                self._is_chosen[field] = not self._columns or any(_is_within(field, name) for name in self._columns)
            if self._is_chosen[field] and _may_be_item(text):
                try:
                    yield row, id, as_text(field) or "", text.encode()
                except UnicodeEncodeError:
                    raise DataError(f"the {field!r} of row {row:,} is not UTF-8", "Save the file as UTF-8.") from None

    def _keep_telling(self, fields: list[_Field]) -> pa.Table:
        """Keep the fields that are long enough, and add their `letters`."""
        table = pa.table(list(zip(*fields, strict=True)), schema=_FIELD) if fields else _FIELD.empty_table()
        texts = table["text"].combine_chunks()
        letters = as_binary(*self._letters.fold(*raw_bytes(texts)))
        hashes, bounds = self._words.hash_words(*raw_bytes(texts))
        keep = np.diff(bounds) >= self._min_words
        keep &= _count_different(hashes, bounds) >= int(_DIFFERENT_SHARE * self._min_words)
        keep &= np.diff(raw_bytes(letters)[1]) >= SHORTEST_ITEM
        table = table.append_column("letters", letters).filter(keep)
        table = table.filter(_weigh_each(table["letters"]) >= LETTERS_PER_WORD * self._min_words)
        self._size += table["letters"].nbytes
        if self._size > _MOST_LETTERS:
            raise ConfigError(
                "The evaluation files hold over a billion letters. Check that --against names no training data, "
                "or make a drop list for each part of them."
            )
        return table


def _find_id(record: dict[str, Any]) -> str | None:
    return next((as_text(record[name]) for name in _ID_NAMES if isinstance(record.get(name), str | int)), None)


def _walk_texts(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each string at any depth, with its dotted path. The strings of a list all have the list's path."""
    waiting = list(reversed(record.items()))
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, str):
            yield path, value
        elif isinstance(value, dict):
            waiting += [(f"{path}.{name}", each) for name, each in reversed(value.items())]
        elif isinstance(value, list | tuple):
            waiting += [(path, each) for each in reversed(value)]
        elif isinstance(value, bytes):
            # Some writers store text as bytes. Other bytes are an image or the like.
            try:
                yield path, value.decode()
            except UnicodeDecodeError:
                continue


def _may_be_item(text: str) -> bool:
    """Rule out short answers before they are folded, and ASCII without a space, which is a link, a path or a key."""
    return not text.isascii() or (len(text) >= SHORTEST_ITEM and len(text.split(None, 1)) > 1)


def _is_within(field: str, column: str) -> bool:
    return field == column or field.startswith(f"{column}.")


def _count_different(hashes: Offsets, bounds: Offsets) -> Offsets:
    """Count the different words of each text."""
    texts = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    keys = np.sort(texts << 32 | hashes & 0xFFFFFFFF)
    return np.bincount(texts[np.diff(keys, prepend=-1) != 0], minlength=len(bounds) - 1)


def _weigh_each(letters: pa.ChunkedArray) -> Offsets:
    data, starts = raw_bytes(letters.combine_chunks())
    return sum_weights(weigh(data), starts)


def _remove_stock(fields: pa.Table, contents: Offsets, has_list: Flags) -> tuple[pa.Table, list[str]]:
    """Return the fields that do not recur in too many rows, and the texts of the others.

    `contents` has a hash of each row's texts. Rows with the same texts count as one. `has_list` flags the rows
    that have a list of strings.
    """
    different, owners = np.unique(contents, return_inverse=True)
    rows, owners = len(different), owners[fields["row"].to_numpy()]
    numbers = pc.dictionary_encode(fields["letters"].combine_chunks()).indices.to_numpy().astype(np.int64)
    pair_numbers, pair_owners = np.unique(np.column_stack([numbers, owners]), axis=0).T
    holders = np.bincount(pair_numbers)[numbers]
    has_company = np.isin(numbers, pair_numbers[np.bincount(pair_owners)[pair_owners] > 1])
    too_many_if_long = min(max(_STOCK_SHARE * rows, _STOCK_ROWS), _MANY_ROWS)
    too_many = np.where(_weigh_each(fields["letters"]) < _LONG_FIELD_LETTERS, _STOCK_ROWS, too_many_if_long)
    may_be_question = ~has_company & ~has_list[fields["row"].to_numpy()] & (holders <= _MOST_CHOICES)
    is_stock = (holders >= too_many) & ~may_be_question
    is_stock |= (holders == rows) & (rows > 1)
    return fields.filter(~is_stock), pc.unique(fields["text"].filter(is_stock)).to_pylist()


def _refuse_if_no_item(root: Location, benchmarks: list[Benchmark], config: DecontaminateConfig) -> None:
    if any(len(each.fields) for each in benchmarks):
        return
    rows = sum(each.rows for each in benchmarks)
    if not rows:
        raise ConfigError(f"{root} holds no rows, so nothing could be found. Replace it, or take it out of --against.")
    fields = f"in {some_of(map(repr, config.against_column))} " if config.against_column else ""
    if stock := next((text for each in benchmarks for text in each.stock_texts), None):
        raise ConfigError(
            f"{root} yields no item, so nothing could be found: each of its long texts, such as {stock[:60]!r}, recurs "
            "in so many rows that it passes for an instruction. If they are questions, give each only one row. "
            "If the questions are shorter, lower --min-words."
        )
    remedy = "Name its columns in --against-column too" if config.against_column else "Lower --min-words"
    raise ConfigError(
        f"{root} yields no item, so nothing could be found: none of its {rows:,} row(s) has a text {fields}that has "
        f"{config.min_words} words or more. {remedy}, or take it out of --against."
    )


def _combine(benchmarks: list[Benchmark], ignored_files: list[str]) -> Items:
    fields = pa.concat_tables([each.fields for each in benchmarks]).combine_chunks()
    owners = np.repeat(np.arange(len(benchmarks)), [len(each.fields) for each in benchmarks])
    rows = np.cumsum([0, *(each.rows for each in benchmarks)])[owners] + fields["row"].to_numpy()
    distinct = pc.dictionary_encode(fields["letters"].combine_chunks())
    numbers = distinct.indices.to_numpy().astype(np.int64)
    _, firsts = np.unique(numbers, return_index=True)
    fields = fields.drop_columns(["letters"]).append_column("benchmark", [owners]).append_column("item", [numbers])
    letters = join_spellings(
        fields["text"].take(firsts), distinct.dictionary, rows[firsts], Folder(None, Style.LETTERS)
    )
    return Items(benchmarks, fields, letters, ignored_files)
