"""What documents are compared by, whatever their format and tokenizer: their content, or their n-grams of words."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardsmith.core.batch import Batch, Flags, Offsets, as_binary, equal, raw_bytes
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.reader import DatasetReader
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.decoding import decode_to_bytes
from shardsmith.tokenizer.kernels.native import Loops
from shardsmith.tokenizer.vocabulary import Vocabulary
from shardsmith.words.folding import Folder, Style
from shardsmith.words.machine_code import load_loops

NGRAM_WORDS = 5

_Loaded = TypeVar("_Loaded")
# No id and no text has these bytes.
_SEPARATOR = pa.scalar(b"\xfe" * 4, pa.large_binary())


def compiled_loops() -> Loops:
    return load_loops("shardsmith.duplicates.compiled.loops")


class Ngrams(NamedTuple):
    """The hashes of the n-grams of document `i` are `hashes[bounds[i]:bounds[i + 1]]`, in the document's order."""

    hashes: Offsets
    bounds: Offsets


class Contents(NamedTuple):
    """The bytes of document `i` are `values[i * step]`. With a step of 2, the values between them are BOS and EOS."""

    values: pa.Array
    step: int = 1

    def take(self, documents: Offsets) -> pa.Array:
        return self.values.take(documents * self.step)

    def sizes(self) -> Offsets:
        return np.diff(raw_bytes(self.values)[1])[:: self.step]

    def hash(self) -> Offsets:
        data, bounds = raw_bytes(self.values)
        view, starts, ends = data.data, bounds[: -1 : self.step].tolist(), bounds[1 :: self.step].tolist()
        hashes = [xxhash.xxh3_64_intdigest(view[start:end]) for start, end in zip(starts, ends, strict=True)]
        return np.array(hashes, np.uint64).view(np.int64)


class Decoder:
    """An output's tokenizer. Each process loads its parts on first use, and its threads share them."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._loaded: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._folder,)

    def _load_once(self, name: object, load: Callable[[], _Loaded]) -> _Loaded:
        with self._lock:
            if name not in self._loaded:
                self._loaded[name] = load()
            loaded: _Loaded = self._loaded[name]
            return loaded

    def _backend(self) -> Backend:
        # Exact copies under one tokenizer are found without it, and so without these imports.
        from shardsmith.tokenizer.frozen import load_decoder

        return self._load_once("backend", lambda: load_decoder(DatasetReader(self._folder)))

    def _vocabulary(self) -> Vocabulary:
        return self._load_once("vocabulary", self._backend().build_vocabulary)

    def decode(self, documents: Batch) -> pa.Array:
        return decode_to_bytes(self._backend(), self._vocabulary(), documents)

    def hash_ngrams(self, documents: Batch, style: Style, n: int = NGRAM_WORDS) -> Ngrams:
        folder = self._load_once(style, lambda: Folder(self._backend(), style, self._vocabulary()))
        words, offsets = folder.hash_words(documents.ids, documents.offsets)
        hashes, bounds = np.empty(len(words), np.int64), np.zeros(len(offsets), np.int64)
        count = compiled_loops()["hash_ngrams"](words, offsets, len(documents), n, hashes, bounds)
        return Ngrams(hashes[:count], bounds)


@dataclass(frozen=True)
class Speller:
    """Turns the documents of one output into bytes that are equal just for exact copies, in any of the outputs."""

    recipe: Recipe
    decoder: Decoder
    as_text: bool
    """Whether the outputs have different tokenizers, so that their ids cannot be compared."""

    def spell(self, documents: Batch) -> Contents:
        """Return each document's ids or text, without BOS and EOS. A partly trained one adds its trained part."""
        heads = equal(documents.firsts, self.recipe.bos_id) & (documents.lengths > 1)
        tails = equal(documents.lasts, self.recipe.eos_id) & (documents.lengths > heads)
        if documents.mask is None and not self.as_text:
            # Unlike `trim`, this copies nothing.
            edges = np.column_stack([documents.offsets[:-1] + heads, documents.offsets[1:] - tails]).ravel()
            return Contents(as_binary(_as_int32(documents), edges), step=2)
        documents = documents.trim(heads.astype(np.int64), tails.astype(np.int64))
        whole = self._as_bytes(documents)
        if documents.mask is None:
            return Contents(whole)
        with_trained = pc.binary_join_element_wise(whole, self._as_bytes(trained_part(documents)), _SEPARATOR)
        return Contents(pc.if_else(is_partly_trained(documents), with_trained, whole))

    def _as_bytes(self, documents: Batch) -> pa.Array:
        return self.decoder.decode(documents) if self.as_text else as_binary(_as_int32(documents), documents.offsets)


def make_spellers(outputs: list[DatasetReader]) -> list[Speller]:
    """Return a speller for each output. Outputs with the same tokenizer share a decoder."""
    decoders: dict[tuple[tuple[str, str], ...], Decoder] = {}
    identities = [tuple(sorted(output.head.recipe.tokenizer.items())) for output in outputs]
    for identity, output in zip(identities, outputs, strict=True):
        decoders.setdefault(identity, Decoder(output.folder))
    return [
        Speller(output.head.recipe, decoders[identity], as_text=len(decoders) > 1)
        for identity, output in zip(identities, outputs, strict=True)
    ]


def is_partly_trained(documents: Batch) -> Flags:
    if documents.mask is None:
        return np.zeros(len(documents), bool)
    return documents.count(documents.mask) < documents.lengths


def trained_part(documents: Batch) -> Batch:
    return documents if documents.mask is None else replace(documents, mask=None).keep_tokens(documents.mask)


def _as_int32(documents: Batch) -> Any:
    return documents.ids.view(np.int32) if documents.ids.itemsize == 4 else documents.ids.astype(np.int32)
