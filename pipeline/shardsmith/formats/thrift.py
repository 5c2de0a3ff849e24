"""Thrift's compact protocol, as far as a Parquet footer needs it. Fields go by number, so unknown ones survive."""

from collections.abc import Callable
from typing import Any

Struct = dict[int, list[Any]]
"""Maps the number of each field to its type and its value. The value of a list is its items' type and its items."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_INTEGERS = _I16, _I32, _I64
_LONG_LIST = 15


def encode_unsigned(number: int) -> bytes:
    """Write seven bits in each byte, the lowest first. Parquet's runs of levels have such lengths too."""
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    data.append(number)
    return bytes(data)


def encode_integer(number: int) -> bytes:
    return encode_unsigned(2 * number if number >= 0 else -2 * number - 1)


def edit_items(data: bytes, field: int, edit: Callable[[Struct], None]) -> bytes:
    """Return an encoded struct in which `edit` has changed each item of one list of structs.

    Each item is encoded again at once, so a long list takes little memory.
    """
    reader = _Reader(data)

    def rewrite() -> bytes:
        edit(item := reader.read_struct())
        return _encode_struct(item)

    return _encode_struct(reader.read_struct({field: rewrite}))


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def read_struct(self, item_readers: dict[int, Callable[[], Any]] | None = None) -> Struct:
        fields: Struct = {}
        number = 0
        while header := self._read_byte():
            step, kind = header >> 4, header & 0x0F
            number = number + step if step else self._read_value(_I16)
            if kind in (_TRUE, _FALSE):
                fields[number] = [kind, None]
            elif item_readers and number in item_readers:
                fields[number] = [kind, self._read_list(item_readers[number])]
            else:
                fields[number] = [kind, self._read_value(kind)]
        return fields

    def _read_value(self, kind: int) -> Any:
        if kind in _INTEGERS:
            number = self._read_unsigned()
            return number >> 1 ^ -(number & 1)
        if kind == _STRUCT:
            return self.read_struct()
        if kind in (_LIST, _SET):
            return self._read_list()
        if kind == _MAP:
            raise ValueError("a Parquet footer holds no map")
        size = self._read_unsigned() if kind == _BINARY else 8 if kind == _DOUBLE else 1
        self._at += size
        return self._data[self._at - size : self._at]

    def _read_list(self, read_item: Callable[[], Any] | None = None) -> tuple[int, list[Any]]:
        count, kind = divmod(self._read_byte(), 16)
        if count == _LONG_LIST:
            count = self._read_unsigned()
        return kind, [read_item() if read_item else self._read_value(kind) for _ in range(count)]

    def _read_unsigned(self) -> int:
        number = shift = 0
        while (byte := self._read_byte()) > 0x7F:
            number |= (byte & 0x7F) << shift
            shift += 7
        return number | byte << shift

    def _read_byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]


def _encode_struct(fields: Struct) -> bytes:
    parts, last = [], 0
    for number, (kind, value) in fields.items():
        if 0 < number - last < 16:
            parts.append(bytes([(number - last) << 4 | kind]))
        else:
            parts.append(bytes([kind]) + encode_integer(number))
        if value is not None:
            parts.append(_encode_value(kind, value))
        last = number
    return b"".join(parts) + b"\0"


def _encode_value(kind: int, value: Any) -> bytes:
    if kind in _INTEGERS:
        return encode_integer(value)
    if isinstance(value, dict):
        return _encode_struct(value)
    if kind in (_LIST, _SET):
        item_kind, items = value
        header = bytes([min(len(items), _LONG_LIST) << 4 | item_kind])
        if len(items) >= _LONG_LIST:
            header += encode_unsigned(len(items))
        return header + b"".join(_encode_value(item_kind, item) for item in items)
    # Anything else is already in bytes, as is a struct that `edit_items` has encoded.
    return (encode_unsigned(len(value)) if kind == _BINARY else b"") + bytes(value)
