"""What shardsmith needs from a tokenizer library."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardsmith.core.batch import Ids, Offsets
from shardsmith.tokenizer.canonical_spec import CanonicalSpec
from shardsmith.tokenizer.kernels.cut_rule import CutRule
from shardsmith.tokenizer.vocabulary import Vocabulary

Files = dict[str, bytes]
"""A tokenizer's files, by name."""

MAX_ID = (1 << 24) - 1
"""Tables are indexed by id, so an absurd id is refused before it costs gigabytes."""


class Backend(Protocol):
    """A loaded tokenizer, as `tokenizers`, tiktoken or sentencepiece provides it."""

    kind: str
    """The kind of model, such as "byte-level BPE"."""
    special: dict[str, int]
    """The tokens that are marked as special."""
    added: dict[str, int]
    """All tokens that are matched before the text is split. They include the special tokens."""
    unknown_id: int | None
    joins_pieces: bool
    """Whether the library's decoder only joins the vocabulary's pieces, so that it need not be called."""
    strips_space: bool
    """Whether the decoder removes one leading space after it has joined the pieces."""
    drops_whitespace: bool
    """Whether the split rule removes whitespace, by design."""
    slowness: int
    """Roughly how many times as long the library takes for a text as tokenizers 1.x does with a byte-level model."""

    @property
    def cut_rule(self) -> CutRule | None:
        """Where a text can be cut without changing its ids. It is None if no such place is known."""

    @property
    def size(self) -> int:
        """The highest id plus one."""

    @property
    def base_size(self) -> int:
        """The count of tokens, without the added ones."""

    def identity(self) -> dict[str, str]:
        """Return the library with its major version, and a digest of each part that decides behaviour."""

    def canonical_spec(self) -> CanonicalSpec: ...

    def build_vocabulary(self) -> Vocabulary: ...

    def token_to_id(self, token: str) -> int | None: ...

    def id_to_token(self, id: int) -> str | None: ...

    def encode(self, texts: list[str]) -> Sequence[NDArray[np.integer]]:
        """Return the library's ids for each text, without BOS and EOS. Only allowed special tokens are matched."""

    def encode_column(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        """Do the same as `encode` for a column that holds large strings and no nulls."""

    def encode_without(self, text: str, hidden: frozenset[int]) -> NDArray[np.integer]:
        """Encode a text as if the vocabulary did not have the hidden tokens."""

    def renamed(self, names: dict[str, str]) -> Files:
        """Return the files of a copy of this tokenizer, in which these tokens are special and have new names."""

    def decode(self, ids: Ids) -> str: ...

    def normalize(self, texts: list[str]) -> list[bytes]:
        """Apply the tokenizer's own normalization to each text."""
