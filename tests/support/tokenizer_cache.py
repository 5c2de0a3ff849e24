"""Let the tests of one process share the slow parts of loading a tokenizer.

Loading takes most of the time of a small run. Only values that never change are shared: what the `tokenizers`
library parses and compiles, the table of each id's bytes, and the conversion of a tiktoken encoding. Every call
still builds its own backend and encoder, so no test sees another's state. Subprocesses load tokenizers as usual.
"""

import copy
import functools

from shardsmith.tokenizer.files import conversion
from shardsmith.tokenizer.kernels import library
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend

# A large tokenizer holds a few hundred megabytes.
_KEPT_TOKENIZERS = 10
# A smaller file loads in a few milliseconds, and would only push a large one out.
_SMALLEST_FILE = 200_000


class _Parsed:
    """A parsed tokenizer that serializes and compiles itself only once."""

    def __init__(self, tokenizer):
        self.to_str = functools.cache(tokenizer.to_str)
        self.compile = functools.cache(tokenizer.compile)


def share_tokenizers(monkeypatch):
    _share_parsing(monkeypatch)
    _share_vocabularies(monkeypatch)
    _share_conversions(monkeypatch)


def _share_parsing(monkeypatch):
    parse = library.parse

    @functools.lru_cache(_KEPT_TOKENIZERS)
    def parse_once(json):
        return _Parsed(parse(json))

    def parse_or_reuse(json):
        return parse(json) if len(json) < _SMALLEST_FILE else parse_once(json)

    monkeypatch.setattr(library, "parse", parse_or_reuse)


def _share_vocabularies(monkeypatch):
    build, built = TokenizersBackend.build_vocabulary, {}

    def build_or_reuse(backend):
        key = tuple(backend.identity().values())
        if key not in built:
            built[key] = build(backend)
        # The copy builds its own lazy tables.
        return copy.copy(built[key])

    monkeypatch.setattr(TokenizersBackend, "build_vocabulary", build_or_reuse)


def _share_conversions(monkeypatch):
    convert, converted = conversion.as_json, {}

    def convert_or_reuse(definition, *pattern):
        key = hash(tuple(definition.ranks.items())), tuple(definition.special.items()), pattern
        if key not in converted:
            converted[key] = convert(definition, *pattern)
        return converted[key]

    monkeypatch.setattr(conversion, "as_json", convert_or_reuse)
