"""Find the rows of JSON that is not one object on each line: a JSON array, or indented objects one after another.

Python's parser says where each value ends. The values then go the way of lines, so the same rules judge both.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator

from shardsmith.core.errors import DataError

_ARRAY = rb'\[\s*([{"\]]|\Z)'
# The first line leaves an object open, and the next line has a key, or is an indented item of a list.
_INDENTED = rb'\{([^\n]*[,{\[])?[ \t\r]*\n(\s*"[^"\n]*"\s*:|[ \t]+\{)'
_START = re.compile(rb"\s*(%s|%s)" % (_ARRAY, _INDENTED))
_STEP_BYTES = 1 << 20
_LARGEST_VALUE = 256 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*(?=[^ \t\r\n])")
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
# A number, a word such as `-Infinity` or an escape that is cut off makes the parser fail this near the cut.
_CUT_WORD = 16
# Numbers stay text, since only their ends matter here.
_parse = json.JSONDecoder(strict=False, parse_int=str, parse_float=str).raw_decode


def has_values(head: bytes) -> bool:
    """Return whether content that starts so is a JSON array or indented JSON."""
    return _START.match(head.removeprefix(codecs.BOM_UTF8)) is not None


def read_values(stream: io.BufferedReader, limit: int) -> Iterator[tuple[int, str]]:
    """Yield each row with the number of its first line. A row is JSON whose bytes are read as Latin-1.

    A syntax error raises a `DataError`, because nothing shows where the next row starts.
    """
    scanner = _Scanner(stream, max(limit, _LARGEST_VALUE))
    if scanner.peek() != "[":
        while scanner.peek():
            yield scanner.take_value()
        return
    scanner.take("[")
    if scanner.peek() != "]":
        yield scanner.take_value()
        while scanner.take_comma():
            yield scanner.take_value()
    scanner.take("]")
    if scanner.peek():
        raise scanner.error("more follows the end of the array")


class _Scanner:
    """Holds the part of the stream around the current value. Latin-1 leaves the bytes as they are."""

    def __init__(self, stream: io.BufferedReader, limit: int) -> None:
        self._stream, self._limit = stream, limit
        self._text = stream.read(_STEP_BYTES).removeprefix(codecs.BOM_UTF8).decode("latin-1")
        self._at = 0
        # The number of the line that `_counted` lies in.
        self._line, self._counted = 1, 0
        self._dropped = 0

    def peek(self) -> str:
        """Skip white space, and return the next character, which is empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, sign: str) -> None:
        if self.peek() != sign:
            raise self.error(f"expecting ',' or {sign!r}" if self.peek() else "it ends before its array does")
        self._at += 1

    def take_comma(self) -> bool:
        """Move on to the next item of the array, if there is one. A comma after the last item does no harm."""
        if found := _COMMA.match(self._text, self._at):
            self._at = found.end()
        elif self.peek() == ",":
            self._at += 1
            self.peek()
        else:
            return False
        return not self._text.startswith("]", self._at)

    def take_value(self) -> tuple[int, str]:
        while True:
            try:
                end = _parse(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - _CUT_WORD or _OPEN_STRING.match(self._text, error.pos)
                if not (may_be_cut and self._read_more()):
                    self._at = error.pos
                    raise self.error(error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self.error("it is nested too deeply") from None
            else:
                # A number may go on in the next part of the stream.
                if end <= len(self._text) - _CUT_WORD or not self._read_more():
                    break
        line, value = self._count_lines(), self._text[self._at : end]
        self._at = end
        return line, f'{{"text":{value}}}' if value[0] == '"' else value

    def error(self, cause: str) -> DataError:
        return DataError(
            f"it is not valid JSON (line {self._count_lines():,}, byte {self._dropped + self._at + 1:,}: {cause})",
            "Mend it, or write it again with a JSON library.",
        )

    def _count_lines(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _read_more(self) -> bool:
        """Drop what has been taken, and at least double the rest. Return False at the end of the stream."""
        held = len(self._text) - self._at
        if held > self._limit:
            raise DataError(
                f"the JSON value that starts in line {self._count_lines():,} has over {self._limit:,} bytes",
                "If the rows are a list inside that value, save that list alone. "
                "If it is one document, raise --max-document-bytes.",
            )
        if not (more := self._stream.read(max(min(held, self._limit + 1 - held), _STEP_BYTES))):
            return False
        self._count_lines()
        self._dropped += self._at
        self._text, self._at, self._counted = self._text[self._at :] + more.decode("latin-1"), 0, 0
        return True
