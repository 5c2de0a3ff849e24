"""Find how a CSV or TSV file is written: its delimiter, its header, and whether its quotes mean anything."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardsmith.core.batch import Offsets
from shardsmith.core.errors import DataError

_DELIMITERS = ",;\t|"
# With only one column there is nothing to divide, and Excel leaves its commas unquoted where `;` is the delimiter.
_NO_DELIMITER = "\x1f"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_LONGEST_HEADER = 1 << 20
QUOTE = ord('"')
# Two stray quotes can look like a cell of several lines. A few such cells in a row are unlikely to be chance.
_FEW_MULTILINE_CELLS = 3
# This many settle that a file is quoted, which saves parsing the block twice in Python.
_MANY_MULTILINE_CELLS = 100


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    lines: int
    """The lines that it takes, with those before it."""
    text: str
    """The header as it was saved, without its line end."""
    is_padded: bool = False
    """Whether a space follows each delimiter."""

    def split(self, lines: Iterable[str], is_quoted: bool) -> Any:
        """Return Python's reader of these lines, which raises on a quote that is out of place."""
        quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.is_padded, strict=True
        )


def read_header(text: io.TextIOWrapper, usual_delimiter: str) -> Header | None:
    """Read the first row that is not blank from a stream of Latin-1. Return None if there is none."""
    delimiters = usual_delimiter + _DELIMITERS
    for number in itertools.count(1):
        if not (line := text.readline(_LONGEST_HEADER)):
            break
        line = line.removeprefix(codecs.BOM_UTF8.decode("latin-1"))
        if stated := _SEP_LINE.fullmatch(line):
            delimiters = stated[1]
        elif line.strip(f"{_DELIMITERS} \r\n"):
            # A column's name may hold a line break.
            while line.count('"') % 2 and len(line) < _LONGEST_HEADER and (more := text.readline(_LONGEST_HEADER)):
                line, number = line + more, number + 1
            return _parse_header(line, delimiters, number)
    return None


def _parse_header(line: str, delimiters: str, lines: int) -> Header:
    try:
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in delimiters}
    except csv.Error as error:
        raise DataError(f"its first row is no header ({error})", "Name the columns in the first row.") from None
    delimiter = max(splits, key=lambda each: len(splits[each]))
    # The name of a column may hold commas, as `size (w, h, d)` does, and in a TSV file they need no quotes.
    if delimiters.startswith("\t") and len(splits["\t"]) > 1:
        delimiter = "\t"
    names = [name.encode("latin-1").decode(errors="replace").strip() for name in splits[delimiter]]
    text = line.rstrip("\r\n")
    if len(names) == 1:
        return Header(names, _NO_DELIMITER, lines, text)
    return Header(names, delimiter, lines, text, is_padded=line.count(f"{delimiter} ") == len(names) - 1)


def find_quotes(block: bytes) -> Offsets:
    return np.flatnonzero(np.frombuffer(block, np.uint8) == QUOTE)


def count_in_place(block: bytes, quotes: Offsets, delimiter: str) -> int:
    """Count the quotes up to the first that neither opens a cell, closes one, nor is doubled inside one."""
    data = np.frombuffer(block, np.uint8)
    may_touch = np.zeros(256, bool)
    may_touch[list(f'{delimiter}"\r\n'.encode("latin-1"))] = True
    # The byte outside a cell lies before an opening quote, and after a closing one.
    outside = quotes.copy()
    outside[::2] -= 1
    outside[1::2] += 1
    # At either end of the block, a quote is its own neighbour.
    misplaced = np.flatnonzero(~may_touch[data.take(outside, mode="clip")])
    return int(misplaced[0]) if len(misplaced) else len(quotes)


def _count_multiline_cells(block: bytes, quotes: Offsets) -> int:
    """Count the pairs of quotes that enclose a line break. A cell with doubled quotes may count more than once."""
    data = np.frombuffer(block, np.uint8)
    line_of_quote = np.flatnonzero((data == ord("\n")) | (data == ord("\r"))).searchsorted(quotes)
    return int(np.count_nonzero(np.diff(line_of_quote)[::2]))


def uses_quoting(block: bytes, header: Header, is_cut: bool) -> bool:
    """Decide whether the quotes in these lines of a TSV file enclose cells, or are part of the text.

    Spreadsheets and pandas quote a TSV file as they do a CSV file, while databases and scripts do not.
    `is_cut` says that the file goes on, so the block may end inside a cell.
    """
    quotes, width = find_quotes(block), len(header.names)
    in_place = count_in_place(block, quotes, header.delimiter)
    multiline_cells = _count_multiline_cells(block, quotes[:in_place])
    opens_in_last_line = b"\n" not in block[quotes[-1] : -1]
    may_close_later = is_cut and (width == 1 or multiline_cells > 0 or opens_in_last_line)
    is_misquoted = in_place < len(quotes) or (len(quotes) % 2 == 1 and not may_close_later)
    if width == 1:
        # No row has a wrong width to show a mistake, so a file that starts with quoted cells must go on that way.
        return not is_misquoted or multiline_cells >= _FEW_MULTILINE_CELLS
    if not is_misquoted and multiline_cells >= _MANY_MULTILINE_CELLS:
        return True
    lines = [line.decode("latin-1") for line in block.splitlines(keepends=True)]
    end = -1 if is_cut else None
    plain = list(filter(None, header.split(lines, is_quoted=False)))[:end]
    quoted = list(filter(None, csv.reader(lines, delimiter=header.delimiter)))[:end]
    # The reading that breaks fewer rows is the right one.
    plain_faults = sum(len(row) != width for row in plain)
    quoted_faults = sum(len(row) != width for row in quoted) + is_misquoted
    if plain_faults != quoted_faults or len(plain) == len(quoted):
        return quoted_faults <= plain_faults
    # Both readings fit, and give other rows. The first column shows whether each line starts a row.
    if len({re.sub(r"\d+", "0", row[0]) for row in plain}) == 1:
        return False
    if all(row[0] for row in quoted) and not all(row[0] for row in plain):
        return True
    raise DataError(
        "a quote opens in one line and closes in a later one, and it is not clear whether those lines are one row",
        "Save the table as CSV or JSON Lines.",
    )
