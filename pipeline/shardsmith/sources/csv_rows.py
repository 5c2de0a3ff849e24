"""The rows of a CSV or TSV file, with every cell as it was saved.

Arrow parses a block in which every quote and every row is in order. Any other block goes to Python's `csv`, which is
slower, but says what is wrong.
"""

import codecs
import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.core.errors import DataError
from shardsmith.core.ledger import EXCERPT_BYTES
from shardsmith.sources.compression import decompressed
from shardsmith.sources.csv_dialect import count_in_place, find_quotes, read_header, uses_quoting
from shardsmith.sources.faults import Fault
from shardsmith.sources.plain_text import refuse_other_content

_BOM = codecs.BOM_UTF8.decode("latin-1")
_LONGEST_ROW = 256 << 20
# Arrow's parser starts a thread, which costs more than parsing this much in Python.
_FEW_BYTES = 8 << 10
_QUOTING_SAMPLE_BYTES = 256 << 10


class Block(NamedTuple):
    cells: pa.RecordBatch
    """The wanted columns as bytes. They are null in a row that has a fault."""
    faults: dict[int, Fault]


class RowReader:
    """Reads the header, and then the rows in blocks. Latin-1 leaves the bytes as they are."""

    def __init__(self, file: io.BufferedReader, usual_delimiter: str, max_bytes: int = 0) -> None:
        content = decompressed(file)
        refuse_other_content(content.peek())
        self._text = io.TextIOWrapper(content, encoding="latin-1", newline="")
        self._limit = max(2 * max_bytes, _LONGEST_ROW)
        # This limit belongs to the process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), min(self._limit, 2**31 - 1)))
        header = read_header(self._text, usual_delimiter)
        self.names = header.names if header else []
        if header:
            self._header, self._lines_read = header, header.lines
            # In a TSV file, the first block that has a quote decides.
            self._is_quoted = None if "\t" in (usual_delimiter, header.delimiter) else True

    def blocks(self, names: list[str], block_bytes: int) -> Iterator[Block]:
        rest = b""
        while self.names and (block := rest + self._read_lines(block_bytes)):
            if self._is_quoted is None and b'"' in block:
                more = self._read_lines(_QUOTING_SAMPLE_BYTES)
                block += more
                self._is_quoted = uses_quoting(block, self._header, is_cut=len(more) >= _QUOTING_SAMPLE_BYTES)
            end = self._end_of_sound_rows(block) if self._suits_arrow(block) else 0
            if end and (cells := self._parse_at_once(block, end, names)) is not None:
                self._lines_read += block.count(b"\n", 0, end) or block.count(b"\r", 0, end)
                rest, rows = block[end:], Block(cells, {})
            else:
                rest, rows = b"", self._parse_one_by_one(block, names)
            if len(rows.cells):
                yield rows

    def _suits_arrow(self, block: bytes) -> bool:
        # Arrow would drop the BOM of a cell, and a NUL is a sign of damage.
        is_odd = self._header.is_padded or block.startswith(codecs.BOM_UTF8) or b"\0" in block
        repeats_header = len(self.names) > 1 and self._header.text.encode("latin-1") in block
        return len(block) > _FEW_BYTES and not (is_odd or repeats_header)

    def _read_lines(self, size: int) -> bytes:
        return (self._text.read(size) + self._read_line()).encode("latin-1")

    def _read_line(self) -> str:
        if len(line := self._text.readline(self._limit)) == self._limit:
            raise DataError(f"it has a line of over {self._limit:,} bytes", "Mend it, or raise --max-document-bytes.")
        return line

    def _end_of_sound_rows(self, block: bytes) -> int:
        """Return where the last whole row ends, or 0 if a quote is out of place, which Arrow would not notice."""
        if not self._is_quoted:
            return len(block)
        quotes = find_quotes(block)
        if count_in_place(block, quotes, self._header.delimiter) < len(quotes):
            return 0
        end = len(block)
        while (count := int(quotes.searchsorted(end))) % 2:
            end = block.rfind(b"\n", 0, quotes[count - 1]) + 1
        return end

    def _parse_at_once(self, block: bytes, end: int, names: list[str]) -> pa.RecordBatch | None:
        import pyarrow.csv

        # Arrow reads ahead in a thread of its own, which could not let go of Python's memory while Python exits.
        owned = pa.allocate_buffer(end)
        np.frombuffer(owned, np.uint8)[:] = np.frombuffer(block, np.uint8, end)
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(owned),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=end + 1, column_names=self.names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._header.delimiter,
                    quote_char='"' if self._is_quoted else False,
                    newlines_in_values=True,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_binary()), include_columns=names),
            )
        except pa.ArrowInvalid:
            return None
        return next(iter(table.combine_chunks().to_batches()), None)

    def _parse_one_by_one(self, block: bytes, names: list[str]) -> Block:
        """Parse the rows that start in this block. The last one may go on in the stream."""
        lines = [line.decode("latin-1") for line in block.splitlines(keepends=True)]
        reader = self._header.split(itertools.chain(lines, iter(self._read_line, "")), bool(self._is_quoted))
        width = len(self.names)
        # A spreadsheet may end the header with cells that are empty.
        least = max(place + 1 for place, name in enumerate(self.names) if name or name in names or not place)
        rows: list[list[str] | None] = []
        faults = {}
        while (before := reader.line_num) < len(lines):
            number = self._lines_read + before + 1
            try:
                cells = next(reader)
            except csv.Error as error:
                raise DataError(
                    f"the row in line {number:,} has a quote that is out of place or is never closed ({error})",
                    'Put quotes around the cell and write each quote inside it as "", as a CSV library does.',
                ) from None
            if width > 1 and lines[before].removeprefix(_BOM).rstrip("\r\n") == self._header.text:
                saved = self._header.text.encode("latin-1")
                faults[len(rows)] = Fault("invalid_csv", f"line {number:,}: the header again", saved, len(saved))
                rows.append(None)
            elif len(cells) >= least and not any(cells[width:]):
                rows.append(cells)
            elif len(cells) > 1 or "".join(cells).strip():
                saved = self._header.delimiter.join(cells).encode("latin-1")
                detail = f"line {number:,}: {len(cells):,} cell(s), and the header has {width:,}"
                faults[len(rows)] = Fault("invalid_csv", detail, saved[:EXCERPT_BYTES], len(saved))
                rows.append(None)
        self._lines_read += reader.line_num
        places = map(self.names.index, names)
        columns = [[row[place].encode("latin-1") if row else None for row in rows] for place in places]
        return Block(pa.record_batch(columns, schema=pa.schema(dict.fromkeys(names, pa.large_binary()))), faults)
