"""The lines of a file, plain or compressed, in batches. No Python object is made for a line that opens with `{`."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Offsets, as_binary, offsets_of, raw_bytes
from shardsmith.sources.compression import decompressed
from shardsmith.sources.json_values import has_values, read_values
from shardsmith.sources.layout import BATCH_BYTES

# Among lines that end in a line feed, a lone CR is whitespace, unless it stands between two objects.
_CR_BETWEEN_OBJECTS = re.compile(rb'\}[ \t]*\r(?=\s*(?:\xef\xbb\xbf)?\{\s*")')
# The text layer copies what it reads several times, which costs little while that stays in the CPU's cache.
_STEP_BYTES = 1 << 18
LONG_LINE_BYTES = 1 << 20
"""The driver looks at many files at once, so it takes only the outline of a longer line."""
_OUTLINED_STRING, _LONGEST_OUTLINE = 200, 32 << 20
_MANY_ITEMS = re.compile(r",[^\[\]{}]{200,},")
_CUT_ESCAPE = re.compile(r'\\(u[0-9a-fA-F]{0,3})?"')


@dataclass(frozen=True)
class Lines:
    """Lines that are not blank. Each ends in one line feed, however it was saved."""

    values: pa.LargeBinaryArray
    numbers: Offsets
    """The line numbers, from 1, as an editor counts them."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        return zip(self.numbers.tolist(), self.values.to_pylist(), strict=True)

    def slice(self, start: int, count: int) -> "Lines":
        return Lines(self.values.slice(start, count), self.numbers[start : start + count])


def as_str(line: bytes) -> str:
    """Decode a line. A stray byte is kept, because it costs a row only if it stands in a field that is used."""
    return line.decode("utf-8-sig", "surrogateescape")


def parse(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):
        # The fast parser is strict. A NaN in another field, a raw tab, or the BOM of a file
        # that was appended to another is no reason to lose a document.
        return json.loads(as_str(line), strict=False)


def as_text(value: Any) -> str | None:
    """Return a string as valid text, and any other value as its JSON."""
    if value is None or (isinstance(value, str) and value.isascii()):
        return value
    return (value if isinstance(value, str) else json.dumps(value)).encode(errors="backslashreplace").decode()


def batches(
    file: io.BufferedReader, limit: int, batch_bytes: int = BATCH_BYTES, outline: bool = False
) -> Iterator[Lines]:
    """Yield the lines in batches. A line of more than `limit` bytes is cut, but stays longer than `limit`.

    With `outline`, such a line is shortened instead, so that it still shows its fields and their types.

    A batch ends with the line that fills it. Blank lines fill nothing, so they move no batch's bounds,
    and so no shard's.

    Each row of a JSON array or of indented JSON comes as one line. Such a row is never cut.
    """
    stream = decompressed(file)
    if has_values(head := stream.peek()):
        yield from _value_batches(read_values(stream, limit), batch_bytes)
        return
    ends_in_cr = b"\r" in head and b"\n" not in head and _CR_BETWEEN_OBJECTS.search(head) is not None
    # Latin-1 leaves bytes as they are, so all that this does is find the ends of lines.
    text = io.TextIOWrapper(stream, encoding="latin-1", newline=None if ends_in_cr else "\n")
    held: list[Lines] = []
    size, number = 0, 1
    while block := _whole_lines(text, min(batch_bytes - size, _STEP_BYTES), limit, outline):
        if b"\r" in block:
            block = _CR_BETWEEN_OBJECTS.sub(b"}\n", block.replace(b"\r\n", b"\n"))
        lines = _split(block.removeprefix(codecs.BOM_UTF8) if number == 1 else block, number)
        number += len(lines)
        if len(lines := _without_blanks(lines, limit)):
            held.append(lines)
            size += len(raw_bytes(lines.values)[0])
        if size >= batch_bytes:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def _value_batches(values: Iterator[tuple[int, str]], batch_bytes: int) -> Iterator[Lines]:
    while True:
        numbers, texts, size = [], [], 0
        for number, text in values:
            numbers.append(number)
            texts.append(text)
            if (size := size + len(text) + 1) >= batch_bytes:
                break
        if not texts:
            return
        data = np.frombuffer("\n".join([*texts, ""]).encode("latin-1"), np.uint8)
        yield Lines(as_binary(data, offsets_of([len(text) + 1 for text in texts])), np.array(numbers))


def _whole_lines(text: io.TextIOWrapper, size: int, limit: int, outline: bool) -> bytes:
    """Read this many bytes, and the rest of the line that the last one is in."""
    start, end = text.read(size - 1), text.readline(limit)
    if len(end) == limit and not end.endswith("\n"):
        rest = _rest_of_line(text)
        whole, newline, head = start.rpartition("\n")
        if outline and (head + end).removeprefix(codecs.BOM_UTF8.decode("latin-1")).lstrip().startswith("{"):
            start, end = whole + newline, _outline(itertools.chain([head, end], rest)).rstrip().ljust(limit)
        for _ in rest:
            pass
    last = end or start
    return "".join([start, end, "\n" if last and not last.endswith("\n") else ""]).encode("latin-1")


def _rest_of_line(text: io.TextIOWrapper) -> Iterator[str]:
    while chunk := text.readline(_STEP_BYTES):
        yield chunk
        if chunk.endswith("\n"):
            return


def _outline(chunks: Iterable[str]) -> str:
    """Shorten the strings and the lists of numbers in a line of JSON, without ever holding the line whole."""
    outline, in_string, room, carried = io.StringIO(), False, 0, ""
    for chunk in chunks:
        # Once these two escapes are gone, every quote starts or ends a string.
        text = (carried + chunk).replace("\\\\", "_").replace('\\"', "_")
        carried = "\\" if text.endswith("\\") else ""
        for number, stretch in enumerate(text.removesuffix(carried).split('"')):
            if number:
                outline.write('"')
                in_string, room = not in_string, _OUTLINED_STRING
            outline.write(stretch[:room] if in_string else _MANY_ITEMS.sub(",", stretch))
            room = max(room - len(stretch), 0)
        if outline.tell() > _LONGEST_OUTLINE:
            break
    return _CUT_ESCAPE.sub('"', outline.getvalue())


def _split(block: bytes, first_number: int) -> Lines:
    data = np.frombuffer(block, np.uint8)
    values = as_binary(data, np.append(0, np.flatnonzero(data == ord("\n")) + 1))
    return Lines(values, np.arange(first_number, first_number + len(values)))


def _without_blanks(lines: Lines, limit: int) -> Lines:
    data, offsets = raw_bytes(lines.values)
    keep = data[offsets[:-1]] == ord("{")
    if keep.all():
        return lines
    others = lines.values.filter(~keep).to_pylist()
    keep[~keep] = [len(line) > limit or not as_str(line).isspace() for line in others]
    return Lines(lines.values.filter(keep), lines.numbers[keep])


def _joined(parts: list[Lines]) -> Lines:
    if len(parts) == 1:
        return parts[0]
    return Lines(pa.concat_arrays([part.values for part in parts]), np.concatenate([part.numbers for part in parts]))
