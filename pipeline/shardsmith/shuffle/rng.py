"""The random choices of `pack`: the order of documents, and the validation split."""

import itertools

import numpy as np
import pyarrow as pa
import xxhash

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.column_paths import column_at
from shardsmith.core.columns import ENDS, STARTS
from shardsmith.core.digests import digest
from shardsmith.core.inherited import inherits, swap_places
from shardsmith.core.recipe import PackRecipe
from shardsmith.dataset.document_hashes import Hashes


def random_bits(count: int, *key: object) -> Hashes:
    """Draw 64-bit values from a key. Only a generator's raw stream is the same in every release of NumPy."""
    return np.random.PCG64(int(digest(" ".join(map(str, key)).encode()), 16)).random_raw(count)


def permutation(count: int, *key: object) -> Offsets:
    # Each value carries its index in its low bits, so no two tie, and `sort` can replace the slower `argsort`.
    low = np.uint64((1 << count.bit_length()) - 1)
    order: Offsets = (np.sort(random_bits(count, *key) & ~low | np.arange(count, dtype=np.uint64)) & low).view(np.int64)
    return order


def hash_key(*key: object) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, key)).encode(errors="replace"))


def scramble(values: Hashes) -> Hashes:
    """Apply the finalizer of SplitMix64, after which each bit of a result depends on every bit of its value."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def hash_rows(rows: pa.RecordBatch) -> Hashes:
    """Hash the file and the row that each document came from, which neither a tokenizer nor a format changes."""
    numbers = rows["row"].to_numpy().astype(np.uint64)
    return scramble(_hash_texts(rows["source"]) + numbers * np.uint64(0x9E3779B97F4A7C15))


def _hash_texts(values: pa.Array) -> Hashes:
    """Hash each value as UTF-8 text, so that the number 7 and the text "7" agree. A null counts as empty."""
    is_binary = pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type)
    texts = (values if is_binary else values.cast(pa.large_string())).cast(pa.large_binary())
    coded = texts.fill_null(b"").dictionary_encode()
    distinct = np.fromiter(map(xxhash.xxh3_64_intdigest, coded.dictionary.to_pylist()), np.uint64)
    hashes: Hashes = distinct[coded.indices.to_numpy()]
    return hashes


def is_held_out(documents: Batch, recipe: PackRecipe) -> Flags:
    """Flag the validation documents by a hash of their ids or of a column. The seed and the corpus do not matter."""
    if not recipe.val_fraction:
        return np.zeros(len(documents), bool)
    if recipe.mixture and recipe.mixture.val_by:
        shown = swap_places(documents.rows)
        values = column_at(shown, recipe.mixture.val_by)
        # Documents without a value are no group, so each goes by where it came from.
        hashes = np.where(np.asarray(values.is_valid()), _hash_texts(values), hash_rows(shown))
    else:
        data = documents.ids.astype("<u4").data
        spans = itertools.pairwise(documents.offsets.tolist())
        hashes = np.fromiter((xxhash.xxh3_64_intdigest(data[a:b]) for a, b in spans), np.uint64, len(documents))
        if inherits(documents.rows.schema):
            # `repair` makes a document of each piece of a long one. Only their inherited place holds them together.
            is_whole = documents.flags(STARTS) & documents.flags(ENDS)
            by_content = is_whole | np.asarray(documents.rows["input_source"].is_null())
            hashes = np.where(by_content, hashes, hash_rows(swap_places(documents.rows)))
    return hashes < np.uint64(int(recipe.val_fraction * 2**64))
