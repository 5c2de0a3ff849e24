"""Compare the documents of an output with those that its origin has now, by their content."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardsmith.core.batch import Batch, Flags
from shardsmith.core.columns import CHAT
from shardsmith.dataset.document_hashes import Hashes, hash_documents, read_sources
from shardsmith.dataset.lineage import Lineage
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import ManifestHeader, Shard
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.migration.decoding import decode_ids, strip_bos_eos
from shardsmith.shuffle.rng import hash_rows
from shardsmith.tokenizer.frozen import load_frozen

# The hash of a document whose content cannot be compared.
_UNKNOWN = 0
# A migration may have kept a row that the origin's tokenizer rejects for one of these reasons.
_TOKENIZER_REJECTS = (
    "encode_failed",
    "id_out_of_range",
    "roundtrip_mismatch",
    "unknown_tokens",
    "special_token_inside",
)


@dataclass(frozen=True)
class Losses:
    count: int
    """At least this many documents of the output are no longer in the origin."""
    first: dict[str, Any] | None
    """The `shard`, `sequence`, `source` and `row` of one of them, if it is known which they are."""
    uncompared: int
    """The documents that could only be counted, as the two outputs give them different ids."""


def find_losses(
    output: DatasetReader, origin: DatasetReader, lineage: Lineage, suspects: set[str], unchanged: set[str]
) -> Losses:
    """Look for the documents of the `suspects` in all sources of the origin but the `unchanged` ones."""

    def suspect_documents() -> Iterator[tuple[Shard, Batch]]:
        seen: set[int] = set()
        for shard, documents in _read(output, suspects, as_pieces=False):
            if lineage.command == "pack":
                documents = documents.filter(documents.rows["origin"].to_numpy() == lineage.number)
            if output.head.recipe.mixture:
                documents = _without_repeats(documents, seen)
            yield shard, documents

    held = _hash_all(output, origin.head, suspect_documents())
    others = {file.source for file in origin.manifest.inputs} - unchanged
    # `repair` takes each row of a shard for a document, even if --max-length cut it from a longer one.
    present = _hash_all(origin, output.head, _read(origin, others, as_pieces=lineage.command == "repair"))

    is_lost = _unmatched(held, present) & (held != _UNKNOWN)
    # A document that cannot be compared may stand for any one of the other output.
    possible = np.count_nonzero(present == _UNKNOWN)
    count = max(int(is_lost.sum() - possible), len(held) - len(present))
    if lineage.command == "migrate":
        count -= _rejects_mended(output.head, origin.head)
    if count <= 0:
        return Losses(0, None, max(int(is_lost.sum()), int(np.count_nonzero(held == _UNKNOWN))))
    if count != is_lost.sum():
        return Losses(count, None, 0)
    at = int(is_lost.argmax())
    for shard, documents in suspect_documents():
        if at < len(documents):
            return Losses(count, documents.rows.slice(at, 1).to_pylist()[0] | {"shard": shard.path}, 0)
        at -= len(documents)
    raise AssertionError("a lost document is in no shard")


def _without_repeats(documents: Batch, seen: set[int]) -> Batch:
    """A mixture may hold several copies of one document of its origin. Keep those that are not yet `seen`."""
    is_new = np.zeros(len(documents), bool)
    for place, key in enumerate(hash_rows(documents.rows).tolist()):
        is_new[place] = key not in seen
        seen.add(key)
    return documents.filter(is_new)


def _read(output: DatasetReader, sources: set[str], as_pieces: bool) -> Iterator[tuple[Shard, Batch]]:
    names = pa.array(list(sources), pa.string())
    # In a packed output, every source has the same range.
    for number in sorted(set().union(*set(output.find_shards(sources).values()))):
        shard = output.manifest.shards[number]
        output.require(shard.files)
        for batch in read_sources(ShardReader.checked(output.input(shard), output.head.recipe), names, as_pieces):
            yield shard, batch


def _hash_all(output: DatasetReader, other: ManifestHeader, batches: Iterable[tuple[Shard, Batch]]) -> Hashes:
    """Hash the documents of one output so that they can be compared with those of another.

    With the same tokenizer, ids and loss masks are compared. With another tokenizer, the text is compared, which is
    known only for plain text that the ids spell exactly.
    """
    head, parts = output.head, [np.empty(0, np.uint64)]
    encoder = None if head.recipe.tokenizer == other.recipe.tokenizer else load_frozen(output)
    for shard, documents in batches:
        is_chat = documents.flags(CHAT, default=shard.chat)
        if encoder is None:
            hashes = hash_documents(documents, [head.recipe, other.recipe], with_mask=True)
            if head.chat and other.chat and head.chat.template != other.chat.template:
                hashes[is_chat] = _UNKNOWN
        else:
            is_text = documents.flags("exact", default=False) & ~is_chat
            hashes = np.full(len(documents), _UNKNOWN, np.uint64)
            if is_text.any():
                texts = decode_ids(strip_bos_eos(documents.filter(is_text), encoder), encoder).to_pylist()
                hashes[is_text] = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)
        parts.append(hashes)
    return np.concatenate(parts)


def _unmatched(held: Hashes, present: Hashes) -> Flags:
    """Flag the hashes that are left when each present hash has been paired with one equal held hash."""
    order, present = held.argsort(kind="stable"), np.sort(present)
    ordered = held[order]
    earlier_copies = np.arange(len(held)) - ordered.searchsorted(ordered)
    flags = np.empty(len(held), bool)
    flags[order] = earlier_copies >= present.searchsorted(ordered, "right") - present.searchsorted(ordered)
    return flags


def _rejects_mended(output: ManifestHeader, origin: ManifestHeader) -> int:
    """Return how many rows the new tokenizer or template may have kept, though the origin rejects them."""
    reasons = set(_TOKENIZER_REJECTS)
    if output.chat:
        reasons |= origin.counts.rejects.keys() - {
            "empty",
            "invalid_utf8",
            "invalid_json",
            "invalid_csv",
            "missing_text",
        }
    return sum(max(origin.counts.rejects.get(name, 0) - output.counts.rejects.get(name, 0), 0) for name in reasons)
