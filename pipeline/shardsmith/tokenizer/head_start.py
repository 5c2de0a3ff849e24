"""Parse and compile a `tokenizer.json` in a thread. That takes half a second, and needs no GIL.

The command line begins it before it imports NumPy and Arrow, so this module imports neither.
"""

import codecs
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import tokenizers

from shardsmith.tokenizer.failures import LibraryError, library_errors
from shardsmith.tokenizer.files.tokenizer_json import make_repeatable


def parse_text(text: str) -> tokenizers.Tokenizer:
    with library_errors():
        return tokenizers.Tokenizer.from_str(text)


def compile_parsed(parsed: tokenizers.Tokenizer) -> "tokenizers.CompiledTokenizer":
    with library_errors():
        return parsed.compile()


class Compiling:
    def __init__(self, parse: Callable[[], tokenizers.Tokenizer]) -> None:
        pool = ThreadPoolExecutor(1)
        self.parsed = parsed = pool.submit(parse)
        self.compiled = pool.submit(lambda: compile_parsed(parsed.result()))
        pool.shutdown(wait=False)


_begun: dict[bytes, Compiling] = {}


def begin(name: str) -> None:
    """Guess at the local file that a tokenizer's or an output's name stands for. Faults are left to `loading`."""
    places = Path(name, "tokenizer.json"), Path(name, "tokenizer/tokenizer.json"), Path(name)
    with suppress(OSError, UnicodeError, LibraryError):
        path = next((place for place in places if place.name == "tokenizer.json" and place.is_file()), None)
        # Neither 0.x nor an encoding of tiktoken takes the file as it is.
        if path and hasattr(tokenizers, "CompiledTokenizer") and not any(path.parent.glob("*.tiktoken")):
            json = make_repeatable(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            text = json.decode()
            _begun[json] = Compiling(lambda: parse_text(text))


def begun(json: bytes) -> Compiling | None:
    """Only for the very same bytes, so a wrong guess does no harm."""
    return _begun.pop(json, None) if _begun else None
