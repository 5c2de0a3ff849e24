"""Choose the columns of a file that hold its text, its conversations or its token ids."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import pyarrow as pa

from shardsmith.core.column_paths import root_of, type_at
from shardsmith.core.columns import ENDS, PER_TOKEN, STARTS
from shardsmith.core.errors import did_you_mean, some_of
from shardsmith.core.text_template import TextTemplate
from shardsmith.sources.layout import ColumnError as ColumnError
from shardsmith.sources.layout import ReadOptions
from shardsmith.sources.named_columns import find_named
from shardsmith.sources.partitions import Partition
from shardsmith.sources.texts import holds_paragraphs, holds_text, is_list
from shardsmith.sources.where import Where

TEXT_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
PAIR = {"prompt": "prompt", "completion": "completion"}
TEXT_NAMES = ("text", "content", "contents", "raw_content", "body", "document")
_CHAT_NAMES = ("messages", "conversations", "conversation")
MEDIA_NAMES = ("image", "images", "video", "videos", "audio", "audios")
# The optional parts of a conversation, each with the names that its column may have. The first name that is there wins.
OPTIONAL_PARTS = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_IDS_NAMES = ("input_ids", "token_ids", "tokens", "ids")
_EDGE = pa.bool_(), pa.list_(pa.bool_())
_PER_ROW = {STARTS: _EDGE, ENDS: _EDGE, "piece": (pa.int32(),)}


@dataclass(frozen=True)
class Columns:
    """The names of the columns that are read from a file, by what they hold. A name may be a dotted path."""

    text: str | None
    document_id: str | None
    token_ids: str | None = None
    others: tuple[str, ...] = ()
    """Masks, labels and the columns that say where a row was cut. They keep their names."""
    unused: tuple[str, ...] = ()
    """The columns that the output will not have."""
    chat: dict[str, str] = field(default_factory=dict)
    """The column of each part of a conversation, under the name that `chat.messages` gives the part."""
    more_prompts: tuple[str, ...] = ()
    """The columns whose text follows that of the `prompt` part, each after a blank line."""
    media: tuple[str, ...] = ()
    """The columns that attach images, video or sound to a conversation."""
    rivals: tuple[str, ...] = ()
    """Other columns that are named like text. A row whose text is null is not empty if one of these is filled."""
    may_gain_text: bool = False
    """Whether token rows may yet turn out to have `text` or `messages`, to be compared with."""
    metadata: dict[str, str] = field(default_factory=dict)
    """For each kept column that the file has, its name in the file. It may have one of the roles above as well."""
    template: TextTemplate | None = None
    """It builds the text, in place of the column `text`."""
    where: Where | None = None
    partition: Partition = field(default_factory=dict)
    """The keys in the file's path that it has no column for."""
    roots: tuple[str, ...] = ()
    """The columns at the top level of the file that hold all of the above."""

    @property
    def main(self) -> list[str]:
        if self.template:
            return list(self.template.columns)
        return [self.token_ids] if self.token_ids else list(self.chat.values()) or [self.text or ""]

    @property
    def needs_template(self) -> bool:
        return bool(self.chat) and not self.token_ids

    @property
    def names(self) -> list[str]:
        names = (
            self.token_ids,
            self.text,
            *(self.template.columns if self.template else ()),
            self.document_id,
            *self.others,
            *self.chat.values(),
            *self.more_prompts,
            *self.media,
        )
        names += self.rivals
        return list(dict.fromkeys(name for name in names if name))

    @property
    def all_names(self) -> list[str]:
        """The columns that a reader of tables must read."""
        return list(self.roots or self.names)


def choose_columns(names: Collection[str], options: ReadOptions) -> Columns:
    ids = sorted((name for name in names if name.lower() == "id"), reverse=True)
    id = options.id_column or (ids[0] if ids else None)
    if options.template:
        return Columns(None, id, template=options.template)
    if options.tokens is None:
        if conversation := _conversation_columns(names, options):
            return _with_optional_parts(replace(conversation, document_id=id), names, options)
        column = _the_one(names, options.text_column, TEXT_NAMES, "text")
        rivals = [name for name in names if name != column and name.strip().lower() in TEXT_NAMES]
        return Columns(column, id, rivals=() if options.text_column else tuple(rivals))
    main = _the_one(names, options.tokens.ids_column, _IDS_NAMES, "ids")
    checked = not options.tokens.ignore_text and (options.text_column or "text" in names)
    text = _the_one(names, options.text_column, TEXT_NAMES, "text") if checked else None
    # In a shard of ours, messages are metadata, and may hold turns that were cut from the ids.
    has_messages = "messages" in names and not {"source", "row", "exact"} <= set(names)
    chat = {"messages": "messages"} if has_messages and not options.tokens.ignore_text else {}
    return Columns(text, id, main, tuple(name for name in (*PER_TOKEN, *_PER_ROW) if name in names), chat=chat)


def _has_text(names: Collection[str]) -> bool:
    return any(name.strip().lower() in TEXT_NAMES for name in names)


def _conversation_columns(names: Collection[str], options: ReadOptions) -> Columns | None:
    """Find the columns of a conversation's messages. Return None for a file of text."""
    if options.text_column:
        return None
    if options.prompt_columns:
        first, *more = (_the_one(names, name, (), "prompt") for name in options.prompt_columns)
        completion = _the_one(names, options.completion_column, (), "completion")
        return Columns(None, None, chat={"prompt": first, "completion": completion}, more_prompts=tuple(more))
    if chat := _chat_columns(names, options):
        return Columns(None, None, chat=chat)
    if "instruction" in names and "output" in names and not _has_text(names):
        # Alpaca's layout, in which only some rows have an `input`.
        return Columns(None, None, chat={"prompt": "instruction", "completion": "output"}, more_prompts=("input",))
    return None


def _with_optional_parts(columns: Columns, names: Collection[str], options: ReadOptions) -> Columns:
    chat = dict(columns.chat)
    for part, usual in OPTIONAL_PARTS.items():
        if found := [name for name in usual if name in names and name not in columns.names]:
            chat[part] = found[0]
    if options.system_column:
        chat["system"] = _the_one(names, options.system_column, (), "system")
    return replace(columns, chat=chat, media=tuple(name for name in MEDIA_NAMES if name in names))


def _chat_columns(names: Collection[str], options: ReadOptions) -> dict[str, str]:
    pair = PAIR if all(name in names for name in PAIR) else {}
    if options.chat_column in pair:
        return pair
    if not options.chat_column and not any(name.strip().lower() in _CHAT_NAMES for name in names):
        chat = pair
    else:
        chat = {"messages": _the_one(names, options.chat_column, _CHAT_NAMES, "chat")}
    if chat and "text" in names and not options.chat_column:
        column = chat.get("messages", "completion")
        raise ColumnError(
            f"it has both 'text' and {column!r}", f"Choose with --text-column text or --chat-column {column}."
        )
    return chat


def _the_one(names: Collection[str], given: str | None, usual: tuple[str, ...], what: str) -> str:
    found = some_of(map(repr, names), 20)
    if given is not None:
        if given not in names and not (what == "text" and root_of(given, names)):
            remedy = f"{did_you_mean(given, names)} Correct --{what}-column.".lstrip()
            raise ColumnError(f"it has no column {given!r}, only {found}", remedy)
        return given
    likely = [usual[0]] if usual[0] in names else [name for name in names if name.strip().lower() in usual]
    if len(likely) == 1:
        return likely[0]
    other = ("text", "`run` takes text") if what == "ids" else ("input_ids", "`repair` and `verify` take ids")
    remedy = f"Name it with --{what}-column."
    if other[0] in names:
        remedy += f" Or change the command: {other[1]}."
    elif what == "text":
        remedy += " For questions and answers, give --prompt-column and --completion-column."
    raise ColumnError(f"it is not clear which of its columns holds the {what}: {found}", remedy)


def choose_in_schema(schema: pa.Schema, options: ReadOptions) -> Columns:
    columns = choose_columns(schema.names, options)
    columns = replace(columns, more_prompts=tuple(name for name in columns.more_prompts if name in schema.names))
    strings = [each.name for each in schema if each.type in TEXT_AS_BYTES and schema.names.count(each.name) == 1]
    columns = replace(columns, rivals=tuple(name for name in columns.rivals if name in strings))
    if columns.token_ids:
        columns = _with_token_columns(columns, schema)
    columns = with_named_columns(columns, schema, options)
    for name in columns.all_names:
        if schema.names.count(name) > 1:
            raise ColumnError(f"it has two columns named {name!r}", "Rename one of them.")
    if columns.text:
        kind = type_at(schema, columns.text)
        if not (holds_text(kind) or (holds_paragraphs(kind) and not columns.token_ids)):
            remedy = "Name another with --text-column" + (", or add --ignore-text." if columns.token_ids else ".")
            raise ColumnError(f"its column {columns.text!r} holds {kind}, not text", remedy)
    if columns.more_prompts:
        for name in columns.chat["prompt"], *columns.more_prompts:
            if pa.types.is_nested(kind := schema.field(name).type):
                raise ColumnError(
                    f"its column {name!r} holds {kind}, and only text is joined", "Correct --prompt-column."
                )
    return columns


def with_named_columns(columns: Columns, schema: pa.Schema, options: ReadOptions) -> Columns:
    """Complete the choice with the columns that options name, and with the list of those that are left out."""
    named = find_named(schema, replace(columns, rivals=()).names, columns.rivals, options)
    return replace(columns, **named._asdict())


def _with_token_columns(columns: Columns, schema: pa.Schema) -> Columns:
    kinds = dict(zip(schema.names, schema.types, strict=True))
    lists = [each.name for each in schema if is_list(each.type)]
    # A class label is one number for the row, and no loss mask.
    others = [
        name for name in columns.others if (name in lists if name in PER_TOKEN else kinds[name] in _PER_ROW[name])
    ]
    for name in *columns.main, *(name for name in others if name in PER_TOKEN):
        if not _holds_integers(kind := kinds[name], is_mask=name not in (columns.token_ids, "labels")):
            nested = is_list(kind) and is_list(kind.value_type)
            remedy = "Tokenize without return_tensors, or flatten it." if nested else "Cast it, or name another."
            raise ColumnError(f"its column {name!r} holds {kind}, not lists of integers", remedy)
    return replace(columns, others=tuple(others))


def no_columns(options: ReadOptions) -> Columns:
    """Make up the columns of a file without rows, which need not have any."""
    return Columns(None, None, "input_ids") if options.tokens else Columns(options.text_column or "text", None)


def _holds_integers(kind: pa.DataType, is_mask: bool) -> bool:
    if not is_list(kind):
        return bool(kind == pa.null())
    items = kind.value_type
    also = is_mask and (pa.types.is_boolean(items) or pa.types.is_floating(items))
    return bool(pa.types.is_integer(items) or items == pa.null() or also)
