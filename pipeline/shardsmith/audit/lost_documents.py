"""Compare the documents of an output with those that its origin has now, by their content."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardsmith.core.batch import Batch, Flags
from shardsmith.core.columns import CHAT
from shardsmith.core.lazy import lazy
from shardsmith.dataset.document_hashes import Hashes, hash_documents, shards_by_source
from shardsmith.dataset.lineage import Lineage
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import ManifestHeader, Shard
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.migration.decoding import decode_ids, strip_bos_eos
from shardsmith.tokenizer.encoder import Encoder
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


class Place(NamedTuple):
    shard: str
    sequence: int
    source: str
    row: int


@dataclass(frozen=True)
class Losses:
    count: int
    """At least this many documents of the output are no longer in the origin."""
    first: Place | None
    uncompared: int
    """The documents that could only be counted, as the two outputs give them different ids."""


def find_losses(
    output: DatasetReader, origin: DatasetReader, lineage: Lineage, suspects: set[str], unchanged: set[str]
) -> Losses:
    """Look for the documents of the `suspects` in all sources of the origin but the `unchanged` ones."""
    ours, theirs = _Hasher(output, origin.head), _Hasher(origin, output.head)
    shards = output.manifest.shards
    if lineage.command != "pack":
        shards = [shard for name, own in shards_by_source(output.manifest).items() if name in suspects for shard in own]

    names = pa.array(list(suspects), pa.string())

    def suspect_documents(shard: Shard) -> Iterator[Batch]:
        for documents in _read(output, shard, as_rows=False):
            if lineage.command == "pack":
                is_suspect = np.array(pc.is_in(documents.rows["source"], names), bool)
                documents = documents.filter(is_suspect & (documents.rows["origin"].to_numpy() == lineage.number))
            if len(documents):
                yield documents

    by_shard = [ours.hash(suspect_documents(shard)) for shard in shards]
    held = _joined(by_shard)
    others = [
        shard for name, own in shards_by_source(origin.manifest).items() if name not in unchanged for shard in own
    ]
    # `repair` takes each row of a shard for a document, even if --max-length cut it from a longer one.
    present = _joined([theirs.hash(_read(origin, shard, as_rows=lineage.command == "repair")) for shard in others])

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
    for shard, hashes in zip(shards, by_shard, strict=True):
        if at < len(hashes):
            return Losses(count, _place(shard, suspect_documents(shard), at), 0)
        at -= len(hashes)
    raise AssertionError("a lost document is in no shard")


def _read(output: DatasetReader, shard: Shard, as_rows: bool) -> Iterator[Batch]:
    output.require(shard.files)
    contents = ShardReader.checked(output.input(shard), output.head.recipe)
    for batch in contents.pieces() if as_rows else contents.documents():
        yield batch if batch.has(CHAT) else batch.with_column(CHAT, np.full(len(batch), shard.chat))


class _Hasher:
    """Hashes the documents of one output so that they can be compared with those of another.

    With the same tokenizer, ids and loss masks are compared. With another tokenizer, the text is compared, which is
    known only for plain text that the ids spell exactly.
    """

    def __init__(self, output: DatasetReader, other: ManifestHeader) -> None:
        self._output, self._recipes = output, [output.head.recipe, other.recipe]
        self._has_same_ids = output.head.recipe.tokenizer == other.recipe.tokenizer
        chats = [head.chat for head in (output.head, other) if head.chat]
        self._has_same_template = len({chat.template for chat in chats}) < 2

    @lazy
    def _encoder(self) -> Encoder:
        return load_frozen(self._output)

    def hash(self, batches: Iterator[Batch]) -> Hashes:
        return _joined([self._hash(documents) for documents in batches])

    def _hash(self, documents: Batch) -> Hashes:
        if self._has_same_ids:
            hashes = hash_documents(documents, self._recipes, with_mask=True)
            if not self._has_same_template:
                hashes[documents.flags(CHAT)] = _UNKNOWN
            return hashes
        is_text = np.array(documents.rows["exact"].fill_null(False), bool) & ~documents.flags(CHAT)
        hashes = np.full(len(documents), _UNKNOWN, np.uint64)
        if is_text.any():
            texts = decode_ids(strip_bos_eos(documents.filter(is_text), self._encoder), self._encoder).to_pylist()
            hashes[is_text] = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)
        return hashes


def _joined(parts: list[Hashes]) -> Hashes:
    return np.concatenate([np.empty(0, np.uint64), *parts])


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
        reasons |= origin.counts.rejects.keys() - {"empty", "invalid_utf8", "invalid_json", "missing_text"}
    return sum(max(origin.counts.rejects.get(name, 0) - output.counts.rejects.get(name, 0), 0) for name in reasons)


def _place(shard: Shard, batches: Iterator[Batch], at: int) -> Place:
    rows = pa.concat_batches([batch.rows.select(["sequence", "source", "row"]) for batch in batches])
    return Place(shard.path, **rows.slice(at, 1).to_pylist()[0])
