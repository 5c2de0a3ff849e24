"""The backend for tiktoken encodings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import msgspec
import numpy as np
import pyarrow as pa
import tiktoken
from numpy.typing import NDArray

from shardsmith.core.batch import Ids, Offsets, flatten
from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError
from shardsmith.core.tokenizer_files import RANKS_FILE
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.canonical_spec import CanonicalSpec
from shardsmith.tokenizer.failures import LibraryError, library_errors
from shardsmith.tokenizer.files.conversion import as_json
from shardsmith.tokenizer.files.ranks import Definition
from shardsmith.tokenizer.kernels import library
from shardsmith.tokenizer.kernels.cut_rule import CutRule
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend
from shardsmith.tokenizer.vocabulary import Vocabulary

# Characters from each end of one document per batch. tiktoken is slow enough that more would show.
_SAMPLE = 1024
_OWN_PATTERN = "pattern that tiktoken applies by itself (see `convert`)"


class TiktokenBackend:
    """Runs a tiktoken encoding. A faster conversion to `tokenizers` is used where it gives tiktoken's own ids."""

    kind = "byte-level BPE (tiktoken)"
    unknown_id: int | None = None
    joins_pieces = True
    strips_space = False
    drops_whitespace = False
    slowness = 8 if library.IS_OLD else 1

    def __init__(self, definition: Definition, files: Files, allowed: Sequence[str]) -> None:
        self._definition = definition
        self._files = files
        self._allowed = set(allowed)
        with library_errors():
            self._encoding = tiktoken.Encoding(
                "shardsmith",
                pat_str=definition.pattern,
                mergeable_ranks=definition.ranks,
                special_tokens=definition.special,
            )
        self.special = self.added = definition.special
        self.size = self._encoding.n_vocab
        self.base_size = len(definition.ranks)

    @cached_property
    def _converted(self) -> TokenizersBackend | None:
        converted = self._files.get("tokenizer.json")
        return TokenizersBackend(converted, sorted(self._allowed)) if converted else None

    @property
    def cut_rule(self) -> CutRule | None:
        # The conversion is known to give tiktoken's ids, so its cuts are safe for tiktoken too.
        return self._converted.cut_rule if self._converted else None

    def identity(self) -> dict[str, str]:
        return {
            "library": f"tiktoken {tiktoken.__version__.split('.')[0]}",
            "vocabulary": digest(self._files[RANKS_FILE]),
            "list of added tokens": digest(msgspec.json.encode(self.special, order="sorted")),
            "split rule": digest(self._definition.pattern.encode()),
            "`convert` setting": str(self._definition.convert),
        }

    def canonical_spec(self) -> CanonicalSpec:
        if self._converted:
            return self._converted.canonical_spec()
        # With no proven conversion, the pattern can only be compared with another of tiktoken's.
        parts = TokenizersBackend(as_json(self._definition), sorted(self._allowed)).canonical_spec()
        return replace(parts, pipeline=parts.pipeline | {"split rule": None, _OWN_PATTERN: self._definition.pattern})

    def build_vocabulary(self) -> Vocabulary:
        pieces = {rank: token for token, rank in self._definition.ranks.items()}
        return Vocabulary(pieces | {id: token.encode() for token, id in self.special.items()})

    def token_to_id(self, token: str) -> int | None:
        return self.special.get(token, self._definition.ranks.get(token.encode()))

    def id_to_token(self, id: int) -> str | None:
        try:
            return self._encoding.decode([id])
        except (KeyError, OverflowError):
            return None

    def agrees_on(self, texts: list[str]) -> bool:
        """Whether the conversion, if there is one, gives tiktoken's own ids."""
        if self._converted is None:
            return True
        return all(map(np.array_equal, self._converted.encode(texts), map(self._own_ids, texts)))

    def encode(self, texts: list[str]) -> list[NDArray[np.integer]]:
        if library.IS_OLD and "tokenizer.json" in self._files:
            return list(map(self._own_ids_if_any, texts))
        if self._converted is None or not texts:
            return [self._own_ids(text) for text in texts]
        self._cross_check(texts[len(texts) // 2])
        return self._converted.encode(texts)

    def encode_column(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        if library.IS_OLD or self._converted is None or not len(texts):
            return flatten(self.encode(texts.to_pylist()))
        self._cross_check(texts[len(texts) // 2].as_py())
        return self._converted.encode_column(texts)

    def _cross_check(self, sample: str) -> None:
        if not self.agrees_on([sample[:_SAMPLE] + sample[_SAMPLE:][-_SAMPLE:]]):
            # Documents outside the sample may be wrong too, so nothing written so far is proven.
            raise ConfigError(
                f"The fast form of this encoding disagrees with tiktoken on the text {sample[:80]!r}. "
                "Set `convert: false` under `tokenizer` in the config, and use a new output."
            )

    def encode_without(self, text: str, hidden: frozenset[int]) -> NDArray[np.integer]:
        # tiktoken matches no special token unasked, and a rank cannot be hidden.
        return self._own_ids(text)

    def renamed(self, names: dict[str, str]) -> Files:
        special = {names.get(text, text): id for text, id in self.special.items()}
        files = self._files | replace(self._definition, ranks={}, special=special).to_files()
        files[RANKS_FILE] = self._files[RANKS_FILE]
        return files | (self._converted.renamed(names) if self._converted else {})

    def _own_ids(self, text: str) -> NDArray[np.integer]:
        with library_errors():
            return self._encoding.encode_to_numpy(text, allowed_special=self._allowed, disallowed_special=())

    def _own_ids_if_any(self, text: str) -> NDArray[np.integer]:
        """tiktoken is faster than tokenizers 0.x, but its regex engine gives up on a million spaces."""
        try:
            return self._own_ids(text)
        except LibraryError:
            return cast(TokenizersBackend, self._converted).encode([text])[0]

    def decode(self, ids: Ids) -> str:
        return self._encoding.decode(ids.tolist())

    def normalize(self, texts: list[str]) -> list[bytes]:
        return [text.encode() for text in texts]
