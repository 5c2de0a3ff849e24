"""Which columns of a table to read, and those columns in the types that the rest of the flow knows."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import pyarrow as pa

from shardsmith.batch import ENDS, STARTS
from shardsmith.errors import DataError, did_you_mean, some_of
from shardsmith.formats.provenance import packed_edges
from shardsmith.inputs.layout import Wanted, as_text
from shardsmith.rules.columns import PER_TOKEN

TEXT_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
PAIR = {"prompt": "prompt", "completion": "completion"}
_TEXT_NAMES = ("text", "content", "contents", "raw_content", "body", "document")
_CHAT_NAMES = ("messages", "conversations", "conversation")
_IDS_NAMES = ("input_ids", "token_ids", "tokens", "ids")
_EDGE = pa.bool_(), pa.list_(pa.bool_())
_PER_ROW = {STARTS: _EDGE, ENDS: _EDGE, "piece": (pa.int32(),)}


class ColumnError(DataError):
    """A readable file has no column that is clearly the text, or the ids."""


@dataclass(frozen=True)
class Columns:
    text: str | None
    id: str | None
    ids: str | None = None
    others: tuple[str, ...] = ()
    """Masks, labels and our own marks, which keep their names."""
    unused: tuple[str, ...] = ()
    """Lists beside the ids that the output will not have."""
    chat: dict[str, str] = field(default_factory=dict)
    """The parts of a conversation, by the names that `chat.messages` knows -> their columns."""
    may_gain_text: bool = False
    """Whether token rows may yet turn out to have `text` or `messages`, to be compared with."""

    @property
    def main(self) -> list[str]:
        return [self.ids] if self.ids else list(self.chat.values()) or [self.text or ""]

    @property
    def needs_template(self) -> bool:
        return bool(self.chat) and not self.ids

    @property
    def names(self) -> list[str]:
        names = self.ids, self.text, self.id, *self.others, *self.chat.values()
        return list(dict.fromkeys(name for name in names if name))


def choose_columns(names: Collection[str], wanted: Wanted) -> Columns:
    ids = sorted((name for name in names if name.lower() == "id"), reverse=True)
    id = ids[0] if ids else None
    if wanted.tokens is None:
        if chat := _chat_columns(names, wanted):
            return Columns(None, id, chat=chat | {name: name for name in ("system", "tools") if name in names})
        return Columns(_the_one(names, wanted.text_column, _TEXT_NAMES, "text"), id)
    main = _the_one(names, wanted.tokens.ids_column, _IDS_NAMES, "ids")
    checked = not wanted.tokens.ignore_text and (wanted.text_column or "text" in names)
    text = _the_one(names, wanted.text_column, _TEXT_NAMES, "text") if checked else None
    chat = {"messages": "messages"} if "messages" in names and not wanted.tokens.ignore_text else {}
    return Columns(text, id, main, tuple(name for name in (*PER_TOKEN, *_PER_ROW) if name in names), chat=chat)


def _chat_columns(names: Collection[str], wanted: Wanted) -> dict[str, str]:
    if wanted.text_column:
        return {}
    pair = PAIR if all(name in names for name in PAIR) else {}
    if wanted.chat_column in pair:
        return pair
    if not wanted.chat_column and not any(name.strip().lower() in _CHAT_NAMES for name in names):
        chat = pair
    else:
        chat = {"messages": _the_one(names, wanted.chat_column, _CHAT_NAMES, "chat")}
    if chat and "text" in names and not wanted.chat_column:
        column = chat.get("messages", "completion")
        raise ColumnError(
            f"it has both 'text' and {column!r}. Choose with --text-column text or --chat-column {column}."
        )
    return chat


def _the_one(names: Collection[str], wanted: str | None, usual: tuple[str, ...], what: str) -> str:
    found = some_of(map(repr, names), 20)
    if wanted is not None:
        if wanted not in names:
            raise ColumnError(
                f"it has no column {wanted!r}, only {found}.{did_you_mean(wanted, names)} Correct --{what}-column."
            )
        return wanted
    likely = [usual[0]] if usual[0] in names else [name for name in names if name.strip().lower() in usual]
    if len(likely) == 1:
        return likely[0]
    other = ("text", "`run` takes text") if what == "ids" else ("input_ids", "`repair` and `verify` take ids")
    raise ColumnError(
        f"it is not clear which of its columns holds the {what}: {found}. Name it with --{what}-column."
        + (f" Or change the command: {other[1]}." if other[0] in names else "")
    )


def choose_in_schema(schema: pa.Schema, wanted: Wanted) -> Columns:
    columns = choose_columns(schema.names, wanted)
    for name in columns.names:
        if schema.names.count(name) > 1:
            raise ColumnError(f"it has two columns named {name!r}. Rename one of them.")
    if columns.text:
        kind = schema.field(columns.text).type
        values = kind.value_type if pa.types.is_dictionary(kind) else kind
        if values not in (*TEXT_AS_BYTES, *TEXT_AS_BYTES.values(), pa.null()):
            remedy = "Name another with --text-column" + (", or add --ignore-text." if columns.ids else ".")
            raise ColumnError(f"its column {columns.text!r} holds {kind}, not text. {remedy}")
    if not columns.ids:
        return columns
    lists = [each.name for each in schema if _is_list(each.type)]
    # A class label is one number for the row, and no loss mask.
    others = [
        name
        for name in columns.others
        if (name in lists if name in PER_TOKEN else schema.field(name).type in _PER_ROW[name])
    ]
    for name in columns.ids, *(name for name in others if name in PER_TOKEN):
        if not _holds_integers(kind := schema.field(name).type, is_mask=name not in (columns.ids, "labels")):
            nested = _is_list(kind) and _is_list(kind.value_type)
            remedy = "Tokenize without return_tensors, or flatten it." if nested else "Cast it, or name another."
            raise ColumnError(f"its column {name!r} holds {kind}, not lists of integers. {remedy}")
    unused = tuple(name for name in lists if name not in (columns.ids, *others))
    return replace(columns, others=tuple(others), unused=unused)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _holds_integers(kind: pa.DataType, is_mask: bool) -> bool:
    if not _is_list(kind):
        return bool(kind == pa.null())
    items = kind.value_type
    also = is_mask and (pa.types.is_boolean(items) or pa.types.is_floating(items))
    return bool(pa.types.is_integer(items) or items == pa.null() or also)


def select(table: pa.RecordBatch, columns: Columns) -> pa.RecordBatch:
    selected = {}
    if columns.text:
        text = table[columns.text]
        if pa.types.is_dictionary(text.type):
            text = text.dictionary.cast(pa.large_binary()).take(text.indices)
        selected["text"] = text.cast(pa.large_binary())
    if columns.id:
        selected["id"] = as_text(table[columns.id])
    if columns.chat:
        selected["chat"] = pa.StructArray.from_arrays(
            [_decoded(table[name]) for name in columns.chat.values()], list(columns.chat)
        )
    if columns.ids:
        selected["input_ids"] = _as_lists(table[columns.ids])
    for name in columns.others:
        if name in PER_TOKEN:
            selected[name] = _as_lists(table[name])
        else:
            selected[name] = packed_edges(len(table)) if _is_list(table[name].type) else table[name]
    return pa.record_batch(selected)


def _decoded(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _as_lists(values: pa.Array) -> pa.Array:
    untyped = values.type == pa.null() or values.type.value_type == pa.null()
    return values.cast(pa.large_list(pa.int64() if untyped else values.type.value_type))
