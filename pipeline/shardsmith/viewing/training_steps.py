"""Connect documents with training steps, as `Loader` divides a packed output."""

from collections import defaultdict
from typing import Any

from shardsmith.config.commands import ShowConfig
from shardsmith.core.columns import ENDS
from shardsmith.core.errors import ConfigError
from shardsmith.core.inherited import OTHER_PLACE
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.shard_reader import DOCUMENT_KEY
from shardsmith.loader.schedule import plan_steps, require_shuffled
from shardsmith.loader.spans import Span
from shardsmith.loader.stream import Piece, Stream, find_shard_starts
from shardsmith.viewing.choosing import Chosen
from shardsmith.viewing.excerpts import choose_windows, describe_document
from shardsmith.viewing.token_text import TokenDecoder
from shardsmith.viewing.views import Document, Stretch

# The other pieces of a document are first looked for this many sequences before and after the step.
_FIRST_REACH = 512

_Key = tuple[Any, ...]


class TrainingSteps:
    """The steps of the training split, for the `global_batch` and the `seq_len` that `show` was given."""

    def __init__(self, output: DatasetReader, config: ShowConfig) -> None:
        assert config.global_batch
        require_shuffled(output)
        self._output, self._manifest = output, output.manifest
        shards = self._manifest.shards
        self._places = [place for place, shard in enumerate(shards) if shard.split == "train"]
        self._shards = [shards[place] for place in self._places]
        self._schedule = plan_steps(output, self._shards, config.global_batch, config.seq_len, _spell_as_flag)
        self._starts = find_shard_starts(self._manifest, self._shards)
        self._stream = Stream(output.folder, self._manifest, self._shards)

    def find_steps(self, chosen: Chosen) -> list[int]:
        """Return the steps that hold a token of a document."""
        if chosen.number not in self._places:
            return []
        shard, base = chosen.shard, self._starts[self._places.index(chosen.number)]
        if seq_len := self._manifest.recipe.seq_len:
            sequences = shard.provenance["sequence"].take(shard.document_pieces(chosen.piece)).to_pylist()
            spans = [(sequence * seq_len, seq_len) for sequence in sequences]
        else:
            document = shard.piece(chosen.piece)
            spans = [(document.rows["offset"][0].as_py(), len(document.ids))]
        steps = (self._schedule.find_steps(base + start, base + start + length) for start, length in spans)
        return sorted(set().union(*steps))

    def list_documents(self, step: int, count: int | None, most_tokens: int) -> tuple[list[Document], str]:
        """Return an entry for each of the first `count` pieces of a step, and a sentence about the whole step."""
        schedule = self._schedule
        if step >= schedule.steps:
            raise ConfigError(
                f"There is no step {step}, as the output fills {schedule.steps:,} step(s) of "
                f"{schedule.global_batch:,} sequences. Give a --step from 0 to {schedule.steps - 1}."
            )
        start, stop = step * schedule.step_ids, (step + 1) * schedule.step_ids
        pieces = self._stream.read_pieces(start, stop, schedule.seq_len)
        span, lengths = self._stream.read(start, stop), self._measure_documents(pieces[:count])
        decoder, documents = TokenDecoder(self._output), []
        for piece in pieces[:count]:
            own = lengths[_key_of(piece)]
            document = describe_document(piece.columns, self._manifest, self._places[piece.shard], own)
            document.steps, document.batch_sequence = [step], (piece.position - start) // schedule.seq_len
            first = sum(own[: piece.columns.get("piece", 0)]) + piece.skipped
            document.stretches = _build_stretches(piece, span, piece.position - start, first, most_tokens, decoder)
            documents.append(document)
        summary = (
            f"Training step {step} of {schedule.steps:,} has {schedule.global_batch:,} sequence(s), which hold "
            f"{len(pieces):,} piece(s) of {len(set(map(_key_of, pieces))):,} document(s)."
        )
        return documents, summary

    def _measure_documents(self, pieces: list[Piece]) -> dict[_Key, list[int]]:
        """Return the lengths of all stored pieces of these pieces' documents.

        A shard may hold millions of pieces, but those of one document lie close together. So the search starts near.
        """
        seq_len = self._schedule.seq_len
        lowest, highest = self._starts[pieces[0].shard], self._starts[pieces[-1].shard + 1]
        start, stop = pieces[0].position, pieces[-1].position + pieces[-1].tokens
        found: dict[_Key, dict[int, Piece]] = defaultdict(dict)
        near, reach = pieces, _FIRST_REACH * seq_len
        while True:
            for piece in near:
                found[_key_of(piece)][piece.columns.get("piece", 0)] = piece
            rows = [piece.columns["row"] for piece in pieces if not _is_whole(found[_key_of(piece)])]
            if not rows or (start, stop) == (lowest, highest):
                return {key: [own[number].stored_tokens for number in sorted(own)] for key, own in found.items()}
            start, stop, reach = max(start - reach, lowest), min(stop + reach, highest), 2 * reach
            near = self._stream.read_pieces(start, stop, seq_len, only_rows=rows)


def _spell_as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _key_of(piece: Piece) -> _Key:
    # Several documents may have inherited one source and row.
    return tuple(map(piece.columns.get, (*DOCUMENT_KEY, *OTHER_PLACE.names)))


def _is_whole(pieces: dict[int, Piece]) -> bool:
    """Return whether these are all the pieces of a document. Only `pack --seq-len` cuts documents and numbers them."""
    last = pieces[max(pieces)].columns
    return "piece" not in last or (last[ENDS] and len(pieces) == last["piece"] + 1)


def _build_stretches(piece: Piece, step: Span, at: int, first: int, most: int, decoder: TokenDecoder) -> list[Stretch]:
    """Cut out what is shown of a piece. It starts at id `at` of its step, and at token `first` of its document."""
    own = step.cut(at, at + piece.tokens)
    tokens, stretches = decoder.tokens(own.ids), []
    offsets, is_padding = step.layout
    following = int(offsets.searchsorted(at + piece.tokens))
    is_padded = following < len(is_padding) and is_padding[following]
    padding = int(offsets[following + 1] - offsets[following]) if is_padded else 0
    for window in choose_windows(piece.tokens, most, None):
        shown = slice(window.start, window.stop)
        ids = own.ids[shown].tolist()
        stretches.append(
            Stretch(
                piece=piece.columns.get("piece", 0),
                sequence=piece.columns["sequence"],
                offset=piece.offset + window.start,
                position=first + window.start,
                ids=ids,
                tokens=tokens[shown],
                special=list(map(decoder.is_special, ids)),
                trained=[True] * len(ids) if own.mask is None else own.mask[shown].tolist(),
                text=decoder.text(own.ids[shown], tokens[shown]),
                padding=padding if window.stop == piece.tokens else 0,
            )
        )
    return stretches
