"""An output's JSON files as bytes. The two that grow with the output have an item on each line, and come in pieces."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec

from shardsmith.dataset.schema import FORMAT_VERSION, Manifest, ManifestHeader, Record

_BUNDLE_HEAD = b'{"format_version":%d,"records":[' % FORMAT_VERSION
_ITEMS_IN_A_PIECE = 1000


def as_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


def _lines(items: Iterable[object]) -> Iterator[bytes]:
    encoded, before = map(msgspec.json.encode, items), b"\n  "
    while some := list(itertools.islice(encoded, _ITEMS_IN_A_PIECE)):
        yield before + b",\n  ".join(some)
        before = b",\n  "


def manifest_pieces(manifest: Manifest) -> Iterator[bytes]:
    fields = msgspec.structs.asdict(manifest)
    header = ManifestHeader(**{name: fields.pop(name) for name in ManifestHeader.__struct_fields__})
    yield as_json(header).removesuffix(b"\n}\n")
    for name, items in fields.items():
        yield b',\n "%s": [' % name.encode()
        yield from _lines(items)
        yield b"\n ]"
    yield b"\n}\n"


def bundle_pieces(records: Iterable[Record]) -> Iterator[bytes]:
    yield _BUNDLE_HEAD
    yield from _lines(records)
    yield b"\n]}\n"


def bundled(lines: Iterator[bytes]) -> Iterator[Record]:
    """Yield the records of a bundle. A bundle is only a copy, so damaged records are skipped."""
    if next(lines, b"").rstrip() == _BUNDLE_HEAD:
        decode = msgspec.json.Decoder(Record).decode
        for line in lines:
            try:
                yield decode(line.rstrip(b",\n"))
            except ValueError:
                continue
