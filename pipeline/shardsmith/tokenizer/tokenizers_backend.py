"""The backend for a `tokenizer.json`."""

import codecs
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardsmith.core.batch import Ids, Offsets, as_binary
from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.canonical_spec import CanonicalSpec, plain_split
from shardsmith.tokenizer.files.tokenizer_json import BYTE_PIECES, ModelSettings, added_token, parsed, sections_of
from shardsmith.tokenizer.kernels import library
from shardsmith.tokenizer.kernels.cut_rule import CutRule, derive_cut_rule
from shardsmith.tokenizer.kernels.row_joining import RowJoiner
from shardsmith.tokenizer.vocabulary import BYTE_ALPHABET, UNKNOWN, Vocabulary

_PARTS = {
    "model": "vocabulary",
    "added_tokens": "list of added tokens",
    "normalizer": "normalizer",
    "piece_normalizer": "handling of spaces",
    "pre_tokenizer": "split rule",
    "decoder": "decoder",
}
_REMOVES_WHITESPACE = re.compile(
    rb'"(BertPreTokenizer|Whitespace|WhitespaceSplit|CharDelimiterSplit|UnicodeScripts|Removed)"'
)
_FROM_ALPHABET = codecs.charmap_build(BYTE_ALPHABET)


def _sentencepiece_decoder(decoder: dict[str, Any], model: ModelSettings) -> bool | None:
    """Return whether a SentencePiece decoder removes the leading space, or None for another kind of decoder."""
    if model.byte_level:
        return None
    if decoder.get("type") == "Metaspace" and decoder.get("replacement") == "▁" and not model.byte_fallback:
        return decoder.get("prepend_scheme") != "never"
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    if model.byte_fallback and decoder.get("decoders") in (steps, [*steps, strip]):
        return strip in decoder["decoders"]
    return None


class TokenizersBackend:
    """Runs a `tokenizer.json` with the `tokenizers` library. `Backend` describes its methods."""

    def __init__(self, json: bytes, allowed: Sequence[str], *, needs_vocabulary: bool = False) -> None:
        # The library takes half a second to parse and compile a large tokenizer, and holds no GIL meanwhile.
        with ThreadPoolExecutor(1) as pool:
            parsing = pool.submit(library.parse, json)
            compiling = None if allowed else pool.submit(lambda: library.compile_parsed(parsing.result()))
            # Arrow imports pandas, if that is installed, when it first converts a list.
            pa.array([0])
            # The library's own spelling of the file, which is the same however the file was laid out.
            self._spec = sections_of(parsing.result().to_str())
            vocab = parsed(sections_of(self._spec["model"]), "vocab") or {}
            self._model = msgspec.json.decode(self._spec["model"], type=ModelSettings)
            strips = _sentencepiece_decoder(parsed(self._spec, "decoder") or {}, self._model)
            self._space = b" " if strips is None else "▁".encode()
            has_spare_time = compiling and not compiling.done() and isinstance(vocab, dict)
            self._pieces = self._pieces_of(vocab) if needs_vocabulary and has_spare_time else None
        self.kind = ("byte-level " if self._model.byte_level else "") + self._model.type
        self._added: list[dict[str, Any]] = parsed(self._spec, "added_tokens") or []
        special = [token["content"] for token in self._added if token["special"]]
        # An added token that is not special is matched in text, which is just what is asked.
        for token in self._added:
            token["special"] &= token["content"] not in allowed
        self._compiled = compiling.result() if compiling else self._edited(added_tokens=self._added)
        self._model_ids: dict[str, int] = vocab if isinstance(vocab, dict) else self._compiled.get_vocab(False)
        self._joiner = RowJoiner(self._spec | {"added_tokens": self._added}, self._compiled)
        self._without: dict[frozenset[int], library.Compiled] = {}
        self.special = {token: id for token in special if (id := self.token_to_id(token)) is not None}
        self.added = {token.content: id for id, token in self._compiled.added_tokens.items()}
        unknown = self._model.unk_token
        self.unknown_id = self.token_to_id(unknown) if unknown else self._model.unk_id
        plain = self._model.byte_level or strips is not None
        self.joins_pieces = plain and not (self._model.continuing_subword_prefix or self._model.end_of_word_suffix)
        self.strips_space = bool(strips)
        self.drops_whitespace = bool(_REMOVES_WHITESPACE.search(bytes(self._spec["pre_tokenizer"])))
        self.slowness = 24 if library.IS_OLD else 1 if self._model.byte_level else 5

    @cached_property
    def cut_rule(self) -> CutRule | None:
        # A word is proven by joining its pieces.
        return derive_cut_rule(self._spec | {"added_tokens": self._added}, self._model) if self.joins_pieces else None

    def _edited(self, **sections: object) -> library.Compiled:
        return library.compile_spec(self._spec | sections)

    @cached_property
    def size(self) -> int:
        if not self._model_ids:
            raise ConfigError("The tokenizer's vocabulary is empty. Give a trained tokenizer.")
        return max(max(self._model_ids.values()), *self._compiled.added_tokens, 0) + 1

    @property
    def base_size(self) -> int:
        return len(self._model_ids)

    def identity(self) -> dict[str, str]:
        parts = {name: digest(bytes(self._spec[key])) for key, name in _PARTS.items()}
        return {"library": f"tokenizers {library.MAJOR}", **parts}

    def canonical_spec(self) -> CanonicalSpec:
        steps = {key: parsed(self._spec, key) for key in _PARTS if key != "model"}
        parts = sections_of(self._spec["model"])
        settings = {key: msgspec.json.decode(raw) for key, raw in parts.items() if key not in ("vocab", "merges")}
        # Files leave out a default or write it down, and name the unknown token by its id or its text.
        kind = {key: value for key, value in settings.items() if value and key not in ("ignore_merges", "unk_id")}
        pipeline = {
            "kind of model": kind | {"unknown": self.unknown_id is not None and self.id_to_token(self.unknown_id)},
            **{_PARTS[key]: steps[key] for key in ("normalizer", "piece_normalizer")},
            "spelling of spaces": self._space,
            "split rule": plain_split(steps["pre_tokenizer"]),
        }
        flags = ["lstrip", "rstrip", "single_word", "special"]
        # This flag says whether a token is sought before or after normalizing, and so before or after other tokens.
        if steps["normalizer"] or steps["piece_normalizer"] or not all(token["special"] for token in self._added):
            flags.append("normalized")
        added = {
            t["content"]: {"id": self.added.get(t["content"]), "normalized": False} | {f: bool(t.get(f)) for f in flags}
            for t in self._added
        }
        return CanonicalSpec(
            pipeline=pipeline,
            decoder=self.strips_space if self.joins_pieces else steps["decoder"],
            settings=settings,
            vocabulary=self._model_ids,
            added={text: rule for text, rule in added.items() if rule["id"] is not None},
            model=bytes(self._spec["model"]),
        )

    def added_around(self) -> tuple[list[int], list[int]]:
        """Return the ids that the post-processor puts before a text, and the ids that it puts after."""
        before: list[int] = []
        after: list[int] = []
        side = before
        for item in (parsed(self._spec, "post_processor") or {}).get("single", []):
            if "seq" in item:
                side = after
            side.extend(item.get("ids", []))
        return before, after

    def roles(self) -> dict[str, str]:
        """Return the special tokens that the file itself declares, such as `{"eos_token": "</s>"}`."""
        return parsed(self._spec, "role_to_token") or {}

    def renumbered(self) -> dict[str, tuple[int, int | None]]:
        """Find the added tokens to which the library gives another id than the file. Return both ids of each."""
        ids = {token["content"]: (token["id"], self.token_to_id(token["content"])) for token in self._added}
        return {token: pair for token, pair in ids.items() if pair[0] != pair[1]}

    def build_vocabulary(self) -> Vocabulary:
        pieces, self._pieces = self._pieces or self._pieces_of(self._model_ids), None
        for id, token in self._compiled.added_tokens.items():
            # The byte-level decoder prefers the model's reading of an id that has both.
            if not (self._model.byte_level and id in pieces):
                pieces[id] = self._spaced(token.content.encode())
        if self.unknown_id is not None:
            pieces[self.unknown_id] = UNKNOWN
        return Vocabulary(pieces)

    def _pieces_of(self, ids: dict[str, int]) -> dict[int, bytes]:
        return {id: self._piece(token) for token, id in ids.items()}

    def _piece(self, token: str) -> bytes:
        model = self._model
        if model.continuing_subword_prefix and token != model.continuing_subword_prefix:
            token = token.removeprefix(model.continuing_subword_prefix)
        if model.end_of_word_suffix:
            token = token.removesuffix(model.end_of_word_suffix)
        if model.byte_level:
            try:
                return codecs.charmap_encode(token, "strict", _FROM_ALPHABET)[0]
            except UnicodeEncodeError:
                return token.encode()
        return (
            bytes([BYTE_PIECES[token]])
            if model.byte_fallback and token in BYTE_PIECES
            else self._spaced(token.encode())
        )

    def _spaced(self, data: bytes) -> bytes:
        return data if self._space == b" " else data.replace(self._space, b" ")

    def token_to_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        return self._compiled.id_to_token(id) if 0 <= id < self.size else None

    def encode(self, texts: list[str]) -> list[NDArray[np.integer]]:
        ids, offsets = library.encode(self._compiled, texts)
        return np.split(ids, offsets[1:])[:-1]

    def encode_column(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        joined = self._joiner.encode(texts) if self._joiner.is_worth_using(texts) and not self.cut_rule else None
        return joined or library.encode(self._compiled, texts.to_pylist())

    def encode_without(self, text: str, hidden: frozenset[int]) -> NDArray[np.integer]:
        if hidden not in self._without:
            self._without[hidden] = self._hide(hidden)
        return library.encode(self._without[hidden], [text])[0]

    def _hide(self, hidden: frozenset[int]) -> library.Compiled:
        """Give these tokens names that no text contains. Removing the tokens would shift other ids."""
        return self._edited(
            **self._with_names({self.id_to_token(id) or "": f"<{digest(str(id).encode())}>" for id in hidden})
        )

    def renamed(self, names: dict[str, str]) -> Files:
        sections = self._with_names(names)
        # transformers adds a token that only its config calls special.
        missing = [added_token(names[old], self.token_to_id(old), True) for old in names.keys() - self.added.keys()]
        special = {*names.values(), *self.special}
        added = [token | {"special": token["content"] in special} for token in sections["added_tokens"] + missing]
        return {"tokenizer.json": msgspec.json.encode(self._spec | sections | {"added_tokens": added})}

    def _with_names(self, names: dict[str, str]) -> dict[str, Any]:
        added = [token | {"content": names.get(token["content"], token["content"])} for token in self._added]
        sections = {"added_tokens": added, "role_to_token": None}
        # Compare ids, because the library respells a byte-level model's special tokens that are not ASCII.
        if set(map(self.token_to_id, names)).isdisjoint(self._model_ids.values()):
            return sections
        model = parsed(self._spec, "model")
        if self._model.type == "Unigram":
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
        if self._model.unk_token in names:
            model["unk_token"] = names[self._model.unk_token]
        if "merges" in model:
            prefix = self._model.continuing_subword_prefix or ""
            model["merges"] = [
                [a, b] for a, b in model["merges"] if names.keys().isdisjoint((a, b, a + b.removeprefix(prefix)))
            ]
        return sections | {"model": model}

    def decode(self, ids: Ids) -> str:
        return self._compiled.decode(ids.tolist(), skip_special_tokens=False)

    def normalize(self, texts: list[str]) -> list[bytes]:
        normalizer, vocabulary = self._normalizer
        ids, offsets = library.encode(normalizer, texts)
        if ids.max(initial=0) < 256:
            spelled = as_binary(ids.astype(np.uint8), offsets)
        else:
            spelled = vocabulary.decode_bytes(ids, offsets)
        return list(map(self._spaced, spelled.to_pylist()))

    @cached_property
    def _normalizer(self) -> tuple[library.Compiled, Vocabulary]:
        # The library cannot run a normalizer alone. So this is the same tokenizer with a model that
        # has one id for each byte: its ids spell exactly the text that the real model is given.
        model = {"type": "BPE", "vocab": BYTE_PIECES, "merges": [], "byte_fallback": True, "byte_level": False}
        unused = dict.fromkeys(("pre_tokenizer", "post_processor", "decoder", "role_to_token"))
        compiled = self._edited(model=model, added_tokens=self._added, **unused)
        pieces = {id: token.content.encode() for id, token in compiled.added_tokens.items()}
        return compiled, Vocabulary(pieces | {byte: bytes([byte]) for byte in range(256)})
