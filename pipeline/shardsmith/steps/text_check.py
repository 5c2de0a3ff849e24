"""Detect a text column that is not what the user means to train on. The signs show only across many rows."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Offsets
from shardsmith.core.errors import ConfigError
from shardsmith.tokenizer.encoder import Encoder

_SAMPLE_ROWS = 32
_NEARLY_ALL = 0.9
_FEWEST_MARKED_TEXTS = 5
_EDGE_BYTES = 128
# A text that was prepared for another model ends in that model's EOS.
_COMMON_ENDINGS = (
    "</s>",
    "<eos>",
    "[SEP]",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
)
# A URL, the path of a file, or a hash or UUID.
_REFERENCE = re.compile(
    rb"([a-z][a-z0-9+.-]*://|www\.|<?urn:)\S+|[\w./\\:-]*\w\.[a-z]\w{1,4}|[0-9a-f-]{16,}", re.IGNORECASE
)
_LONGEST_REFERENCE = 4096


def sample_texts(texts: pa.Array, rows: Offsets) -> list[bytes]:
    """Take a few texts from all over these rows of a batch, leaving out the blank ones."""
    if len(rows) > _SAMPLE_ROWS:
        rows = rows[np.linspace(0, len(rows) - 1, _SAMPLE_ROWS, dtype=np.int64)]
    return [text for text in texts.take(rows).to_pylist() if text and not text.isspace()]


@dataclass(frozen=True)
class TextCheck:
    """Refuses a column of URLs, and texts that nearly all start or end with a special token written out."""

    own: tuple[bytes, ...]
    """The texts of the tokenizer's special tokens. In a document they stay plain text."""
    foreign: tuple[bytes, ...]
    is_column_guessed: bool

    @classmethod
    def of(cls, encoder: Encoder, text_column: str | None, keep_special_text: bool) -> "TextCheck":
        if keep_special_text:
            return cls((), (), text_column is None)
        own = tuple(text.encode() for text in encoder.reserved if text.strip())
        foreign = tuple(text.encode() for text in _COMMON_ENDINGS if encoder.backend.token_to_id(text) is None)
        return cls(own, foreign, text_column is None)

    def refuse(self, texts: list[bytes], column: str, where: str) -> None:
        """Raise a `ConfigError` if these sample texts look wrong. Its message names the option that decides."""
        if self.is_column_guessed and column != "text" and _are_references(texts):
            example = texts[0].strip().decode(errors="replace").partition("?")[0][:80]
            raise ConfigError(
                f"The column {column!r} of {where} holds URLs or names, such as {example!r}, and not text. "
                f"Name the column of the text with --text-column; to tokenize these, give --text-column {column}."
            )
        if len(texts) < _FEWEST_MARKED_TEXTS:
            return
        ends = [text[-_EDGE_BYTES:].rstrip() for text in texts]
        if token := _usual_token(ends, self.own + self.foreign, bytes.endswith):
            raise self._refusal(where, "ends", token)
        starts = [text[:_EDGE_BYTES].lstrip() for text in texts]
        if token := _usual_token(starts, self.own, bytes.startswith):
            raise self._refusal(where, "starts", token)

    def _refusal(self, where: str, verb: str, special: bytes) -> ConfigError:
        token = repr(special.decode())
        remedy = f"Add --allow-special {token} to make it that token, with a new output if this one has shards"
        if special in self.foreign:
            remedy = "It is another model's token, which --allow-special cannot turn into an id, so remove it"
        return ConfigError(
            f"Nearly every text of {where} {verb} with {token}, and a model would learn to spell that out. "
            f"{remedy}; or add --keep-special-text to keep it as text."
        )


def _are_references(texts: list[bytes]) -> bool:
    references = [text for text in texts if len(text) < _LONGEST_REFERENCE and _REFERENCE.fullmatch(text.strip())]
    return len(references) >= _NEARLY_ALL * len(texts)


def _usual_token(texts: list[bytes], tokens: tuple[bytes, ...], has: Callable[..., bool]) -> bytes | None:
    """If nearly every text has one of the tokens, return the most common token."""
    if sum(has(text, tokens) for text in texts) < _NEARLY_ALL * len(texts):
        return None
    return max(tokens, key=lambda token: sum(has(text, token) for text in texts))
