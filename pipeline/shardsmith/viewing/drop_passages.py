"""Read the documents that an entry of a drop list names, and cut out the text that `show` prints."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardsmith.core.batch import Ids
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.dataset.damage import check_reads, explain_damage
from shardsmith.dataset.drop_list import DropList, content_digest, first_sequences
from shardsmith.dataset.reader import DatasetReader, as_input
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.storage import Location
from shardsmith.viewing.drop_views import Difference, Drop, Passage
from shardsmith.viewing.token_text import TokenDecoder

_CONTEXT_TOKENS = 20
_MOST_DIFFERENCES, _WORDS_OF_A_DIFFERENCE = 5, 12
# Comparing words takes quadratic time, so only this many are compared, from the first difference on.
_COMPARED_WORDS = 2000


class _Document(NamedTuple):
    ids: Ids
    decoder: TokenDecoder

    def text(self, start: int, end: int) -> str:
        ids = self.ids[start:end]
        return self.decoder.text(ids, self.decoder.tokens(ids)) if len(ids) else ""

    def words(self) -> list[str]:
        return self.decoder.plain_text(self.ids).split()


class ListedDocuments:
    """Finds a drop list's outputs by their digests: among those that are given, or else at their recorded paths."""

    def __init__(self, drops: DropList, given: list[DatasetReader], storage_options: Mapping[str, Any]) -> None:
        self._drops, self._options = drops, storage_options
        self._outputs = {content_digest(output.manifest): output for output in given}
        self._decoders: dict[str, TokenDecoder] = {}
        self._tried: set[str] = set()
        self.notes: list[str] = []
        for digest, output in self._outputs.items():
            if not any(each.digest == digest for each in drops.outputs):
                raise ConfigError(
                    f"The drop list {drops.file.location} was made for other data than {output.folder}. "
                    "Name the outputs that it was made for, or only the list."
                )

    def build_drop(self, entry: dict[str, Any], most_tokens: int) -> Drop:
        dropped, kept = self._read(entry, ""), self._read(entry, "match_")
        drop = Drop(document=_name(entry, ""), match=None, similarity=entry["similarity"])
        start, end = entry["span_start"], entry["span_end"]
        has_span = start is not None and end is not None
        if dropped and has_span:
            drop.document.text, drop.document.marked = _around_span(dropped, start, end, most_tokens)
        elif entry["span_text"] is not None:
            drop.document.text, drop.document.marked = entry["span_text"], (0, len(entry["span_text"]))
        elif dropped:
            drop.document.text = _shortened(dropped, 0, len(dropped.ids), most_tokens)
        if entry["period"] and has_span:
            drop.repeated_text, drop.repeats = entry["match_text"], (end - start) // entry["period"]
        elif entry["match_source"] is not None or entry["match_output"] is not None:
            drop.match = _name(entry, "match_")
            drop.match.field = entry["match_field"]
            drop.match.text = _shortened(kept, 0, len(kept.ids), most_tokens) if kept else entry["match_text"]
        if dropped and kept and not np.array_equal(dropped.ids, kept.ids):
            drop.differences = _find_differences(dropped.words(), kept.words())
        return drop

    def _read(self, entry: dict[str, Any], prefix: str) -> _Document | None:
        path, digest, sequence = (entry[prefix + name] for name in ("output", "output_digest", "sequence"))
        if None in (path, digest, sequence) or (output := self._find(path, digest)) is None:
            return None
        manifest, firsts = output.manifest, first_sequences(output.manifest)
        if not 0 <= sequence < firsts[-1]:
            raise ConfigError(f"{self._drops.file.location} names a sequence that {path} lacks. Make the list again.")
        number = int(firsts.searchsorted(sequence, "right")) - 1
        shard = ShardReader(check_reads(as_input(output.folder, manifest.shards[number])), manifest.recipe)
        with explain_damage(shard.file):
            pieces = shard.document_pieces(sequence - int(firsts[number]))
            ids = np.concatenate([shard.piece(piece).ids for piece in pieces.tolist()])
        if digest not in self._decoders:
            self._decoders[digest] = TokenDecoder(output)
        return _Document(ids, self._decoders[digest])

    def _find(self, path: str, digest: str) -> DatasetReader | None:
        if digest not in self._outputs and path not in self._tried:
            self._tried.add(path)
            try:
                output = DatasetReader(Location.of(path, self._options))
                self._outputs[content_digest(output.manifest)] = output
                trouble = "has changed since the list was made"
            except (ConfigError, DataError):
                trouble = "cannot be read"
            if digest not in self._outputs:
                self.notes.append(
                    f"{path} {trouble}, so its documents are not shown. If it has moved, name its new place too."
                )
        return self._outputs.get(digest)


def _name(entry: dict[str, Any], prefix: str) -> Passage:
    return Passage(**{name: entry[prefix + name] for name in ("output", "source", "row", "id")})


def _shortened(document: _Document, start: int, end: int, most: int) -> str:
    """Return the text of these tokens, or of both of their ends if there are too many."""
    if not 0 < most < end - start:
        return document.text(start, end)
    tail = most // 4
    return f"{document.text(start, start + most - tail)} … {document.text(end - tail, end)}"


def _around_span(document: _Document, start: int, end: int, most: int) -> tuple[str, tuple[int, int]]:
    """Return a span's text with some of its context, and the characters that the span covers."""
    context = _CONTEXT_TOKENS if most else len(document.ids)
    before = ("… " if start > context else "") + document.text(max(start - context, 0), start)
    after = document.text(end, end + context) + (" …" if end + context < len(document.ids) else "")
    span = _shortened(document, start, end, most)
    return before + span + after, (len(before), len(before) + len(span))


def _find_differences(dropped: list[str], kept: list[str]) -> list[Difference]:
    pairs = enumerate(zip(dropped, kept, strict=False))
    same = next((at for at, (one, other) in pairs if one != other), min(len(dropped), len(kept)))
    is_cut = max(len(dropped), len(kept)) > same + _COMPARED_WORDS
    dropped, kept = dropped[same : same + _COMPARED_WORDS], kept[same : same + _COMPARED_WORDS]
    steps = difflib.SequenceMatcher(None, dropped, kept).get_opcodes()
    # Where the words were cut off, the ends differ for that reason alone.
    steps = steps[:-1] if is_cut and len(steps) > 1 else steps
    found = [Difference(_some(dropped[a:b]), _some(kept[c:d])) for kind, a, b, c, d in steps if kind != "equal"]
    return found[:_MOST_DIFFERENCES]


def _some(words: list[str]) -> str:
    return " ".join(words[:_WORDS_OF_A_DIFFERENCE]) + (" …" if len(words) > _WORDS_OF_A_DIFFERENCE else "")
