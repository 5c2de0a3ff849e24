"""Rewrite a SentencePiece BPE model as a `tokenizer.json`, for the tools that load an output's tokenizer."""

import random

import msgspec
import pyarrow as pa

from shardsmith.tokenizer.files import patterns
from shardsmith.tokenizer.files.added_tokens import AddedToken
from shardsmith.tokenizer.files.conversion import list_merges
from shardsmith.tokenizer.files.sentencepiece_model import BPE, SPACE, Model, PieceType, changes_text


def space_normalizer(has_prefix: bool) -> dict[str, object]:
    """Return the normalizer that treats spaces as sentencepiece does.

    The usual `Metaspace` step does not: it gives no dummy prefix to a text that starts with a space.
    """
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    prepend = [{"type": "Prepend", "prepend": SPACE}] if has_prefix else []
    return {"type": "Sequence", "normalizers": [*prepend, replace]}


def convert(model: Model, added: list[AddedToken]) -> bytes | None:
    """Return None if a `tokenizer.json` cannot express the model. `added` are all tokens that are matched whole."""
    has_prefix, has_bytes = model.normalizer.add_dummy_prefix, model.trainer.byte_fallback
    if model.trainer.model_type != BPE or changes_text(model):
        return None
    # `tokenizers` would put a dummy prefix after a user-defined symbol, and sentencepiece does not.
    symbols = {id for id, piece in enumerate(model.pieces) if piece.type == PieceType.USER_DEFINED}
    if has_prefix and symbols:
        return None
    # A symbol such as `▁▁` is sought in the text once its spaces have been respelled.
    added = [msgspec.structs.replace(token, normalized=token.id in symbols and not token.special) for token in added]
    decoders = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *([{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if has_prefix else []),
    ]
    unknown = next(piece.piece for piece in model.pieces if piece.type == PieceType.UNKNOWN)
    settings = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": has_bytes}
    vocab = {piece.piece: id for id, piece in enumerate(model.pieces)}
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": added,
            "normalizer": space_normalizer(has_prefix),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": settings | {"vocab": vocab, "merges": _merges(model, {token.id for token in added})},
        }
    )


def _merges(model: Model, hidden: set[int]) -> list[tuple[str, str]]:
    normal = [piece for id, piece in enumerate(model.pieces) if piece.type == PieceType.NORMAL and id not in hidden]
    scores = {piece.piece: piece.score for piece in normal}
    texts = list(scores)
    lefts, rights = list_merges(pa.array(texts, pa.binary()))
    merges = [(texts[left], texts[right]) for left, right in zip(lefts.tolist(), rights.tolist(), strict=True)]
    # sentencepiece breaks a tie by merging the leftmost pair. In Llama 2 and Mistral, all runs of spaces tie.
    # A run is then merged from its left end, and so it is if the merges with longer parts come first.
    return sorted(merges, key=lambda merge: (-scores[merge[0] + merge[1]], -len(merge[1]), -len(merge[0])))


def probes(model: Model) -> list[str]:
    """Return texts that test a conversion: runs of spaces, text that is hard to split, and the model's own pieces."""
    seeded = random.Random(0)
    ordinary = (PieceType.NORMAL, PieceType.USER_DEFINED, PieceType.UNUSED)
    pieces = [piece.piece.replace(SPACE, " ") for piece in model.pieces if piece.type in ordinary]
    runs = [f"{start}{' ' * count}{end}" for count in range(70) for start in ("", "a", "\n") for end in ("", "b", "\n")]
    mixed = ["".join(seeded.choices([*patterns.FRAGMENTS, SPACE], k=12)) for _ in range(500)]
    joined = ["".join(seeded.choices(pieces, k=6)) for _ in range(1000 if pieces else 0)]
    return [*runs, *mixed, *joined]
