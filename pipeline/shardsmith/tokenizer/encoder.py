"""Encode batches of text with a tokenizer whose BOS, EOS and pad have been chosen."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, Ids, flatten
from shardsmith.core.columns import ROUNDTRIP_PROOF
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import Ledger
from shardsmith.core.results import SpecialTokens
from shardsmith.core.tokenizer_files import SENTENCEPIECE_FILE, SETTINGS_FILE
from shardsmith.tokenizer.backend import Backend, Files
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files.ranks import Definition
from shardsmith.tokenizer.kernels.compiled.layout import UNPROVEN
from shardsmith.tokenizer.kernels.selection import Kernel
from shardsmith.tokenizer.kernels.word_cache import Encoded, concatenate
from shardsmith.tokenizer.pattern_search import MultiPatternSearch
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend
from shardsmith.tokenizer.vocabulary import Vocabulary


def open_backend(files: Files, allowed: Sequence[str]) -> Backend:
    if SENTENCEPIECE_FILE in files:
        from shardsmith.tokenizer.sentencepiece_backend import SentencePieceBackend

        return SentencePieceBackend(files, allowed)
    if SETTINGS_FILE not in files:
        if "tokenizer.json" not in files:
            raise LibraryError("there is no tokenizer.json")
        return TokenizersBackend(files["tokenizer.json"], allowed)
    from shardsmith.tokenizer.tiktoken_backend import TiktokenBackend

    return TiktokenBackend(Definition.from_files(files), files, allowed)


@dataclass(frozen=True)
class Spec:
    """A whole tokenizer as plain data, so that a run does not depend on where it came from."""

    name: str
    files: Files
    special: SpecialTokens
    allowed: list[str]
    notes: list[str]
    declared_bos: int | None
    """The BOS that the files declare. Other tools may have added it, even if the tokenizer itself does not."""
    stops: list[int]
    """The ids on which the generation config stops."""


@dataclass(frozen=True)
class Roles:
    """The ids that have a meaning to the steps that check stored tokens."""

    bos: int | None
    eos: int
    pad: int
    opener: int | None
    """The BOS that is added. If none is added, this is the declared BOS, which a document may start with."""
    unknown: int | None
    special: Ids
    """The special ids, except the ones that the user allows inside documents."""
    spacing: list[int]
    """The ids of a line break and a space. A chat template may write several of them after EOS."""


class Encoder:
    """Encodes text so that no text turns into a special token. It can be pickled and sent to workers."""

    def __init__(self, spec: Spec, backend: Backend | None = None) -> None:
        self.spec = spec
        self.backend = backend or open_backend(spec.files, spec.allowed)
        framing = {token.text: token.id for token in (spec.special.bos, spec.special.eos) if token}
        # A single character has no other pieces to be spelled with, so its id is ordinary text.
        reserved = {text: id for text, id in self.backend.special.items() if len(text) > 1} | framing
        reserved = {text: id for text, id in reserved.items() if text not in spec.allowed}
        self._reserved = frozenset(reserved.values())
        unknown = {self.backend.unknown_id} - {*framing.values()}
        self.forbidden: Ids = np.array(sorted(self._reserved - unknown), np.int32)
        """Ids that must not stand inside a document."""
        self.unknown: Ids = np.array([id for id in unknown if id is not None], np.int32)
        bos, eos = spec.special.bos.id if spec.special.bos else None, spec.special.eos.id
        opener = spec.declared_bos if bos is None and spec.declared_bos != eos else bos
        special = np.array(sorted(self._reserved), np.int32)
        spacing: list[int] = []
        for blank in "\n ":
            with suppress(LibraryError):
                spacing += self.backend.encode([blank])[0][-1:].tolist()
        self.roles = Roles(bos, eos, spec.special.pad.id, opener, self.backend.unknown_id, special, spacing)
        self.reserved = reserved
        """The tokens that no text may turn into."""
        self._kernel = Kernel(self.backend)
        self._search = MultiPatternSearch(list(reserved))

    def __reduce__(self) -> tuple[Any, ...]:
        # A compiled tokenizer cannot be pickled, so each process compiles its own.
        return Encoder, (self.spec,), {"vocabulary": self.vocabulary}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.backend.build_vocabulary()

    def renamed(self, names: dict[str, str], *, for_chat: bool = False) -> "Encoder":
        """Return a copy of this tokenizer that matches these tokens by their new names only."""
        spec = self.spec
        tokens = [
            t and msgspec.structs.replace(t, text=names.get(t.text, t.text))
            for t in msgspec.structs.astuple(spec.special)
        ]
        files, allowed = self.backend.renamed(names), [*spec.allowed, *names.values()]
        if for_chat and SENTENCEPIECE_FILE in files:
            from shardsmith.tokenizer.files.sentencepiece_model import settle_for_chat

            files[SENTENCEPIECE_FILE] = settle_for_chat(files[SENTENCEPIECE_FILE])
        renamed = Encoder(replace(spec, files=files, special=SpecialTokens(*tokens), allowed=allowed))
        expected = self.backend.added | {text: self.backend.token_to_id(text) for text in names}
        if renamed.backend.added != {names.get(text, text): id for text, id in expected.items()}:
            raise ConfigError(
                f"The special tokens of {spec.name} do not keep their ids when they are hidden from messages. "
                "Check with `shardsmith doctor` that its added tokens are numbered in sequence."
            )
        return renamed

    def spells_special(self, texts: pa.Array) -> Flags:
        return self._search.find_any(texts)

    def roundtrip(self, texts: list[str]) -> list[bytes]:
        """Encode each text, and return the bytes that its ids spell."""
        encoded = self.encode_texts(texts)
        spelled = self.vocabulary.decode_bytes(encoded.ids, encoded.offsets).to_pylist()
        by_row = dict(zip(encoded.rows["row"].to_pylist(), spelled, strict=True))
        return [by_row.get(row, b"") for row in range(len(texts))]

    @cached_property
    def adds_space(self) -> bool:
        """Whether a space is put before every text, even one that starts with a space."""
        return self.roundtrip([" a"]) == [b"  a"]

    @cached_property
    def is_lossless(self) -> bool:
        """Whether encoding loses nothing. If so, decoding ids and encoding the result must give the same ids."""
        probe = "".join(map(chr, range(1, 0x100))) + "  A  e\u0301 \ufb01 \u4e2d \u200b \ufffd \U0001f600 "
        return self.roundtrip([probe])[0].removeprefix(b" ") == probe.encode()

    def encode_texts(self, texts: list[str]) -> Batch:
        """Encode a list of texts. The column `row` numbers them, and a text that the library fails on is left out."""
        columns = {"source": pa.repeat("", len(texts)), "row": np.arange(len(texts))}
        return self.encode(
            Batch.of_rows(pa.record_batch(columns | {"text": pa.array(texts, pa.large_string())})), Ledger()
        )

    def encode(self, batch: Batch, ledger: Ledger) -> Batch:
        """Give each row the ids of its text, without BOS and EOS. Text that spells a special token stays text."""
        texts = batch.rows["text"]
        failures: dict[int, str] = {}
        ids, offsets, proofs = self._encode_or_bisect(texts, 0, failures)
        batch = Batch(batch.rows, ids, offsets)
        spelled = self.spells_special(texts)
        # Some models have special tokens among their ordinary pieces, and match them regardless.
        matched = {*batch.first_in_row(batch.positions(self.forbidden))}
        if spelled.any():
            matched |= {row for row in batch.first_in_row(batch.positions(self.unknown)) if spelled[row]}
        sequences = list(map(batch.sequence, range(len(batch)))) if matched else []
        for row in matched:
            try:
                sequences[row] = self.backend.encode_without(texts[row].as_py(), self._reserved)
            except LibraryError as error:
                failures[row] = str(error)
            spelled[row], proofs[row] = True, UNPROVEN
        if matched:
            batch = Batch(batch.rows, *flatten(sequences))
        batch = batch.with_column("spells_special", spelled).with_column(ROUNDTRIP_PROOF, proofs)
        return ledger.drop(batch, "encode_failed", failures)

    def _encode_or_bisect(self, texts: pa.Array, first: int, failures: dict[int, str]) -> Encoded:
        """If the library fails on the texts, encode each half, so that only the row that causes it is lost."""
        try:
            return self._kernel.encode(texts, lambda: self.vocabulary)
        except LibraryError as error:
            if len(texts) <= 1:
                failures[first] = str(error)
                return Encoded(*flatten([np.empty(0, np.int32)]), np.full(1, UNPROVEN, np.uint8))
        half = len(texts) // 2
        first_half = self._encode_or_bisect(texts[:half], first, failures)
        return concatenate(first_half, self._encode_or_bisect(texts[half:], first + half, failures))
