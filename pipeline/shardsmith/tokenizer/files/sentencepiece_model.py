"""Read a SentencePiece model, and what the config files beside it add to the model."""

import functools
from enum import IntEnum
from typing import Any, Literal

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from shardsmith.core.errors import ConfigError
from shardsmith.core.tokenizer_files import MODEL_FILE
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files.added_tokens import AddedToken, check_added, named_special

SPACE = "▁"
BPE = 2
KINDS = {1: "Unigram", BPE: "BPE", 3: "word", 4: "character"}

Model = Any
"""A `ModelProto` with the fields of `_MESSAGES`. It keeps all other fields as they are."""


class PieceType(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Settings(msgspec.Struct, frozen=True):
    """What is not in the model's file. An output stores this beside that file."""

    added: list[AddedToken]
    """The tokens that the model does not have, and its user-defined symbols that are special."""
    prefix_after_tokens: Literal["always", "unless spaced", "never"]
    """When the text after a control token gets a dummy prefix, as a whole text does."""


# The classes that come with sentencepiece refuse any protobuf older than the one that generated them. These are
# the fields of its sentencepiece_model.proto that we read, each with its number, its type and its default.
_MESSAGES: dict[str, list[tuple[str, int, str, str | None]]] = {
    "Piece": [("piece", 1, "string", None), ("score", 2, "float", None), ("type", 3, "int32", "1")],
    "Trainer": [
        ("model_type", 3, "int32", "1"),
        ("treat_whitespace_as_suffix", 24, "bool", "false"),
        ("byte_fallback", 35, "bool", "false"),
        ("bos_id", 41, "int32", "1"),
        ("eos_id", 42, "int32", "2"),
        ("pad_id", 43, "int32", "-1"),
        ("bos_piece", 46, "string", "<s>"),
        ("eos_piece", 47, "string", "</s>"),
        ("pad_piece", 48, "string", "<pad>"),
    ],
    "Normalizer": [
        ("precompiled_charsmap", 2, "bytes", None),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
        ("escape_whitespaces", 5, "bool", "true"),
    ],
    "Model": [("pieces", 1, "Piece", None), ("trainer", 2, "Trainer", None), ("normalizer", 3, "Normalizer", None)],
}
# transformers shifts the ids of these models, or rewrites their text, before or after it calls sentencepiece.
_WRAPPED_MODELS = (
    "albert",
    "bigbird_pegasus",
    "camembert",
    "m2m_100",
    "mbart",
    "pegasus",
    "xglm",
    "xlm-roberta",
    "xlnet",
)


@functools.cache
def _model_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="model.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for key, number, kind, default in fields:
            label = field.LABEL_REPEATED if key == "pieces" else field.LABEL_OPTIONAL
            added = described.field.add(name=key, number=number, label=label, default_value=default)
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def parse(data: bytes) -> Model:
    try:
        model = _model_class().FromString(data)
    except message.DecodeError:
        raise LibraryError("it cannot be parsed") from None
    # These come after the pieces. A file that was cut between two pieces would load as a Unigram model.
    if not (model.HasField("trainer") and model.HasField("normalizer")):
        raise LibraryError("it ends before the model's settings")
    if model.trainer.model_type not in KINDS:
        raise LibraryError(f"its kind of model, {model.trainer.model_type}, is not known")
    if not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise LibraryError("one of its pieces is not UTF-8")
    return model


def changes_text(model: Model) -> bool:
    """Return whether the normalizer does more than spell spaces as `▁` and put one before the text."""
    rules = model.normalizer
    moves_space = model.trainer.treat_whitespace_as_suffix or not rules.escape_whitespaces
    return bool(rules.precompiled_charsmap or rules.remove_extra_whitespaces or moves_space)


def settle(data: bytes, config: dict[str, Any], added: list[AddedToken]) -> bytes:
    """Return the `Settings` of a model as JSON. `config` and `added` come from the files beside the model."""
    if config.get("model_type") in _WRAPPED_MODELS:
        raise ConfigError(
            f"A model of the type {config['model_type']} does not use the ids of its SentencePiece file as they are. "
            "Give the model's tokenizer.json. To use those ids regardless, copy the file to a folder of its own."
        )
    model = parse(data)
    ids = {piece.piece: id for id, piece in enumerate(model.pieces)}
    check_added(added, ids, MODEL_FILE)
    special = named_special(config) | {token.content for token in added if token.special}
    special |= set(roles_of(model).values())
    matched = (PieceType.NORMAL, PieceType.USER_DEFINED)
    inside = [
        AddedToken(ids[text], text, special=True)
        for text in special & ids.keys()
        if len(text) > 1 and model.pieces[ids[text]].type in matched
    ]
    # Of the model's own tokens, only those that remove the whitespace beside them need their entry.
    others = [token for token in added if token.content not in ids or token.lstrip or token.rstrip]
    tokens = {token.id: token for token in [*inside, *others]}
    is_legacy = config.get("legacy") is not False or not model.normalizer.add_dummy_prefix
    return msgspec.json.encode(Settings([tokens[id] for id in sorted(tokens)], "always" if is_legacy else "never"))


def settle_for_chat(data: bytes) -> bytes:
    """Adapt `Settings` to a template that writes the space after a token, as in `[INST] Hi`. One space is enough."""
    settings = msgspec.json.decode(data, type=Settings)
    if settings.prefix_after_tokens == "never":
        return data
    return msgspec.json.encode(Settings(settings.added, "unless spaced"))


def roles_of(model: Model) -> dict[str, str]:
    """Return the special tokens that a model was trained with, such as `{"eos_token": "</s>"}`."""
    roles = {}
    controls = {piece.piece for piece in model.pieces if piece.type == PieceType.CONTROL}
    for role in "bos", "eos", "pad":
        text, id = getattr(model.trainer, f"{role}_piece"), getattr(model.trainer, f"{role}_id")
        # sentencepiece goes by the name of a control symbol. A user-defined symbol must also have the role's id.
        if text in controls or (0 <= id < len(model.pieces) and model.pieces[id].piece == text):
            roles[f"{role}_token"] = text
    return roles
