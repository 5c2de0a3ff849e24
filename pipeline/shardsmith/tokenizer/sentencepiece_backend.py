"""The backend for SentencePiece models. sentencepiece itself gives every id, also those that the word cache holds."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa
import sentencepiece
from numpy.typing import NDArray

from shardsmith.core.batch import Ids, Offsets, flatten
from shardsmith.core.digests import digest
from shardsmith.core.tokenizer_files import MODEL_FILE, SENTENCEPIECE_FILE
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.canonical_spec import CanonicalSpec
from shardsmith.tokenizer.failures import LibraryError, library_errors
from shardsmith.tokenizer.files import sentencepiece_conversion as conversion
from shardsmith.tokenizer.files.added_tokens import AddedToken
from shardsmith.tokenizer.files.sentencepiece_model import (
    BPE,
    KINDS,
    SPACE,
    Model,
    PieceType,
    Settings,
    changes_text,
    parse,
    roles_of,
)
from shardsmith.tokenizer.files.tokenizer_json import BYTE_PIECES, ModelSettings
from shardsmith.tokenizer.kernels.cut_rule import CutRule, derive_cut_rule
from shardsmith.tokenizer.kernels.selection import Kernel
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend
from shardsmith.tokenizer.vocabulary import UNKNOWN, Vocabulary

_Processor = sentencepiece.SentencePieceProcessor
_SPACE = SPACE.encode()
# To BPE a text is one word, which takes 100 bytes of memory for each character. So a longer text is encoded in parts.
_LONGEST_ROW = 1 << 18
_NEVER_IN_TEXT = (PieceType.CONTROL, PieceType.UNKNOWN)


class SentencePieceBackend:
    """Runs a SentencePiece model. `Backend` describes its methods.

    sentencepiece matches user-defined symbols in text, but never a control symbol. So a text is first cut at the
    control symbols that are allowed, and at the tokens that a config adds. Each part is then encoded by itself.
    """

    joins_pieces = True
    drops_whitespace = False

    def __init__(self, files: Files, allowed: Sequence[str]) -> None:
        self._data = files.get(MODEL_FILE, b"")
        self._model = model = parse(self._data)
        with library_errors():
            self._settings = msgspec.json.decode(files[SENTENCEPIECE_FILE], type=Settings)
        self._allowed = frozenset(allowed)
        self._texts: list[str] = [piece.piece for piece in model.pieces]
        self._types: list[int] = [piece.type for piece in model.pieces]
        self._tokens = self._list_tokens()
        self._ids = {text: id for id, text in enumerate(self._texts)} | {t.content: t.id for t in self._tokens.values()}
        self.added = {token.content: token.id for token in self._tokens.values()}
        self.special = {token.content: token.id for token in self._tokens.values() if token.special}
        self._hidden = frozenset(id for text, id in self.special.items() if text not in self._allowed)
        self._processors: dict[tuple[frozenset[int], bool], _Processor] = {}
        self._processor(self._hidden)
        self._cutting = self._tokens_to_cut_at(self._hidden)

        is_bpe = model.trainer.model_type == BPE
        self.kind = f"{KINDS[model.trainer.model_type]} (SentencePiece)"
        self.unknown_id: int | None = self._types.index(PieceType.UNKNOWN)
        self.strips_space: bool = model.normalizer.add_dummy_prefix and not model.trainer.treat_whitespace_as_suffix
        self.slowness = 12 if is_bpe else 3
        self.base_size = len(self._texts)
        self.size = max(self._ids.values()) + 1

    def _list_tokens(self) -> dict[int, AddedToken]:
        """Return every token that is matched whole or not at all, in the order of their ids."""
        own = {
            id: AddedToken(id, self._texts[id], special=kind in _NEVER_IN_TEXT)
            for id, kind in enumerate(self._types)
            if kind in _NEVER_IN_TEXT or kind == PieceType.USER_DEFINED
        }
        for token in self._settings.added:
            is_control = token.id in own and own[token.id].special
            own[token.id] = msgspec.structs.replace(token, special=token.special or is_control)
        return dict(sorted(own.items()))

    def _is_symbol(self, id: int) -> bool:
        return id < len(self._types) and self._types[id] == PieceType.USER_DEFINED

    def _tokens_to_cut_at(self, hidden: frozenset[int]) -> dict[str, AddedToken]:
        return {t.content: t for t in self._tokens.values() if t.id not in hidden and not self._is_symbol(t.id)}

    def _processor(self, hidden: frozenset[int], *, has_prefix: bool = True) -> _Processor:
        """Return sentencepiece's processor for a copy of the model in which the hidden pieces are control symbols."""
        if (hidden, has_prefix) not in self._processors:
            model = self._copy_model()
            for id in hidden:
                if id < len(self._types) and self._types[id] in (PieceType.NORMAL, PieceType.USER_DEFINED):
                    model.pieces[id].type = PieceType.CONTROL
            model.normalizer.add_dummy_prefix &= has_prefix
            data = model.SerializeToString()
            with library_errors():
                self._processors[hidden, has_prefix] = _Processor(model_proto=data)
        return self._processors[hidden, has_prefix]

    def _copy_model(self) -> Model:
        return type(self._model).FromString(self._data)

    @cached_property
    def roles(self) -> dict[str, str]:
        """The special tokens that the model was trained with, such as `{"eos_token": "</s>"}`."""
        return roles_of(self._model)

    @cached_property
    def _neighbours(self) -> list[tuple[str, str]] | None:
        """The pairs of characters that the model can join. It is None if a text cannot be cut between any others."""
        # In a Unigram model, the rounding of a long text's score can decide between two splits of a word.
        if self._model.trainer.model_type != BPE or changes_text(self._model):
            return None
        # BPE can join two characters only if they are neighbours in some piece. That holds in any order of merging.
        apart = (*_NEVER_IN_TEXT, PieceType.BYTE)
        pieces = (text for text, kind in zip(self._texts, self._types, strict=True) if kind not in apart)
        return sorted(set(itertools.chain.from_iterable(map(itertools.pairwise, pieces))))

    @cached_property
    def cut_rule(self) -> CutRule | None:
        if self._neighbours is None:
            return None
        spec = {
            "normalizer": conversion.space_normalizer(self.strips_space),
            "added_tokens": [msgspec.structs.asdict(token) | {"special": False} for token in self._cutting.values()],
            "model": msgspec.json.encode({"merges": self._neighbours}),
        }
        return derive_cut_rule(spec, ModelSettings("BPE"))

    @cached_property
    def converted(self) -> bytes | None:
        """A `tokenizer.json` that gives sentencepiece's ids on all probes, or None if there is none."""
        json = conversion.convert(self._model, list(self._tokens.values()))
        if json is None:
            return None
        probes = [text for text in conversion.probes(self._model) if not any(map(text.__contains__, self._allowed))]
        try:
            backend = TokenizersBackend(json, [])
            agrees = backend.added == self.added and all(
                map(np.array_equal, backend.encode(probes), self.encode(probes))
            )
        except LibraryError:
            return None
        return json if agrees else None

    def identity(self) -> dict[str, str]:
        return {
            "library": f"sentencepiece {sentencepiece.__version__.split('.')[0]}",
            "vocabulary": digest(self._data),
            "list of added tokens": digest(msgspec.json.encode(self._settings.added)),
            "handling of spaces": self._settings.prefix_after_tokens,
        }

    def canonical_spec(self) -> CanonicalSpec:
        spaces = {"handling of spaces": (self.strips_space, self._settings.prefix_after_tokens)}
        if self.converted:
            spec = TokenizersBackend(self.converted, sorted(self._allowed)).canonical_spec()
            # The conversion's normalizer only respells spaces, so the text can be recovered from the ids.
            return replace(spec, pipeline=spec.pipeline | spaces | {"normalizer": None})
        # With no proven conversion, a model can only be told to be the same as another, or not.
        pipeline = {"SentencePiece model": digest(self._data), "normalizer": changes_text(self._model), **spaces}
        added = {
            token.content: msgspec.structs.asdict(token) | {"special": token.id in self._hidden}
            for token in self._tokens.values()
        }
        vocabulary = {text: id for id, text in enumerate(self._texts)}
        return CanonicalSpec(pipeline, self.strips_space, {"type": self.kind}, vocabulary, added, model=b"")

    def build_vocabulary(self) -> Vocabulary:
        pieces = {id: text.replace(SPACE, " ").encode() for text, id in self._ids.items()}
        if self._model.trainer.byte_fallback:
            pieces |= {self._ids[text]: bytes([byte]) for text, byte in BYTE_PIECES.items()}
        return Vocabulary(pieces | {self._types.index(PieceType.UNKNOWN): UNKNOWN})

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self.build_vocabulary()

    def token_to_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def id_to_token(self, id: int) -> str | None:
        if id in self._tokens:
            return self._tokens[id].content
        return self._texts[id] if 0 <= id < len(self._texts) else None

    def encode(self, texts: list[str]) -> list[NDArray[np.integer]]:
        if self._cutting:
            return [self._encode_parts(text, self._hidden, self._cutting) for text in texts]
        return self._encode_rows([text.encode() for text in texts])

    def _encode_rows(self, rows: list[bytes]) -> list[NDArray[np.integer]]:
        processor = self._processor(self._hidden)
        if max(map(len, rows), default=0) <= _LONGEST_ROW or self._safe_cut is None:
            return _encode_all(processor, rows)
        encoded = []
        for row in rows:
            first, *rest = _split(row.decode(), self._safe_cut)
            later = _encode_all(self._processor(self._hidden, has_prefix=False), rest)
            encoded.append(flatten([*_encode_all(processor, [first]), *later])[0])
        return encoded

    @cached_property
    def _safe_cut(self) -> re.Pattern[str] | None:
        """A pattern that matches a space or a line break which the model never joins to the character before it."""
        # Unknown characters on both sides of a cut would become one unknown token.
        ends = [end for end in (SPACE, "\n") if end in self._ids or self._model.trainer.byte_fallback]
        if self._neighbours is None or not ends:
            return None
        alternatives = []
        for end in ends:
            joined = "".join(left for left, right in self._neighbours if right == end)
            alternatives.append(f"(?<![ {SPACE}{re.escape(joined)}]){end.replace(SPACE, ' ')}")
        return re.compile("|".join(alternatives))

    def encode_column(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        if self._cutting:
            return flatten(self.encode(texts.to_pylist()))
        processor, rows = self._processor(self._hidden), texts.view(pa.large_binary()).to_pylist()
        if self._after_normalizer is None:
            return flatten(self._encode_rows(rows))
        normalized = pa.array(_normalize_all(processor, rows), pa.large_binary()).view(pa.large_string())
        ids, offsets, _ = self._after_normalizer.encode(normalized, lambda: self._vocabulary)
        return ids, offsets

    @cached_property
    def _after_normalizer(self) -> Kernel | None:
        """The word cache cannot cut text before it is normalized, but can serve the model without that step."""
        model = self._copy_model()
        rules = model.normalizer
        if model.trainer.model_type != BPE or not changes_text(model) or not rules.escape_whitespaces:
            return None
        rules.precompiled_charsmap = b""
        rules.add_dummy_prefix = rules.remove_extra_whitespaces = model.trainer.treat_whitespace_as_suffix = False
        files = {MODEL_FILE: model.SerializeToString(), SENTENCEPIECE_FILE: msgspec.json.encode(self._settings)}
        return Kernel(SentencePieceBackend(files, sorted(self._allowed)))

    def encode_without(self, text: str, hidden: frozenset[int]) -> NDArray[np.integer]:
        hidden |= self._hidden
        return self._encode_parts(text, hidden, self._tokens_to_cut_at(hidden))

    def _encode_parts(self, text: str, hidden: frozenset[int], tokens: dict[str, AddedToken]) -> Ids:
        sequences = []
        for processor, part, token in self._cut(text, hidden, tokens):
            if part:
                with library_errors():
                    sequences.append(processor.encode(part, return_type="numpy"))
            if token:
                sequences.append(np.array([token.id]))
        return flatten(sequences)[0]

    def _cut(
        self, text: str, hidden: frozenset[int], tokens: dict[str, AddedToken]
    ) -> Iterable[tuple[_Processor, str, AddedToken | None]]:
        """Yield each part of a text, with the processor that encodes it and the token that follows it."""
        pattern = self._pattern if tokens is self._cutting else _any_of(tokens)
        parts = pattern.split(text) if tokens else [text]
        found = [None, *(tokens[spelling] for spelling in parts[1::2]), None]
        for part, (before, after) in zip(parts[::2], itertools.pairwise(found), strict=True):
            part = part.lstrip() if before and before.rstrip else part
            part = part.rstrip() if after and after.lstrip else part
            yield self._processor(hidden, has_prefix=before is None or self._gets_prefix(part)), part, after

    def _gets_prefix(self, part: str) -> bool:
        """Return whether the dummy prefix is put before a part of a text that follows a token."""
        # A model that removes extra whitespace drops the space that a part starts with. Its prefix restores that.
        if self._model.normalizer.remove_extra_whitespaces and part[:1].isspace():
            return True
        rule = self._settings.prefix_after_tokens
        return rule == "always" or (rule == "unless spaced" and not part.startswith(" "))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return _any_of(self._cutting)

    def renamed(self, names: dict[str, str]) -> Files:
        model, tokens = self._copy_model(), dict(self._tokens)
        for old, new in names.items():
            id = self._ids[old]
            tokens[id] = msgspec.structs.replace(tokens.get(id, AddedToken(id, old)), content=new, special=True)
            if id < len(self._texts):
                model.pieces[id].piece = new
        settings = Settings(list(tokens.values()), self._settings.prefix_after_tokens)
        return {MODEL_FILE: model.SerializeToString(), SENTENCEPIECE_FILE: msgspec.json.encode(settings)}

    def decode(self, ids: Ids) -> str:
        # The library's decoder leaves out control symbols, and knows no added token.
        data: bytes = self._vocabulary.decode_bytes(ids, np.array([0, len(ids)]))[0].as_py()
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.strips_space else text

    def normalize(self, texts: list[str]) -> list[bytes]:
        if not self._cutting:
            return _normalize_all(self._processor(self._hidden), [text.encode() for text in texts])
        return [b"".join(self._normalize_parts(text)) for text in texts]

    def _normalize_parts(self, text: str) -> Iterable[bytes]:
        for processor, part, token in self._cut(text, self._hidden, self._cutting):
            yield from _normalize_all(processor, [part.encode()])
            if token:
                yield token.content.replace(SPACE, " ").encode()


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern whose one group matches the longest of these tokens."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})")


def _split(text: str, safe_cut: re.Pattern[str]) -> list[str]:
    bounds = [0]
    while found := safe_cut.search(text, bounds[-1] + _LONGEST_ROW // 16):
        bounds.append(found.start())
    return [text[start:stop] for start, stop in itertools.pairwise([*bounds, len(text)])]


def _encode_all(processor: _Processor, texts: list[str] | list[bytes]) -> list[NDArray[np.integer]]:
    if not texts:
        return []
    # The workers already fill the cores. The library releases the GIL.
    with library_errors():
        return list(processor.encode(texts, return_type="numpy", num_threads=1))


def _normalize_all(processor: _Processor, texts: list[bytes]) -> list[bytes]:
    with library_errors():
        normalized = processor.normalize(texts)
    return [text.replace(_SPACE, b" ") for text in normalized]
