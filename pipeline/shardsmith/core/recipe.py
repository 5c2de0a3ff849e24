"""The recipe: everything that decides an output's bytes, and nothing else.

Stored outputs name their recipe by its digest. To add a setting, give its field a default that means "as before":
a field that has its default does not enter the digest, so stored outputs keep theirs.
"""

from functools import cache
from typing import Any, Literal

import attrs
import msgspec
import pyarrow as pa

from shardsmith.config.commands import RunConfig
from shardsmith.config.groups import FILTERS, DocumentConfig, TokenRowConfig
from shardsmith.config.options import USUAL_SHARD_BYTES, Count, Dtype, FormatName, Strategy
from shardsmith.core.digests import digest
from shardsmith.core.metadata import Feature, from_features, to_features
from shardsmith.core.results import SpecialTokens

# Format version 1 digests these fields even when they have their defaults. Never add to this set.
_ALWAYS_DIGESTED = {
    "Recipe": {"token_rows", "converted_from", "packing"},
    "TokenRows": {
        "ids_column",
        "ignore_text",
        "input_dtype",
        "ignore_index",
        "input_pad_id",
        "windows",
        "truncated_at",
    },
}


class TokenRows(msgspec.Struct, frozen=True, kw_only=True):
    """What the user says about token shards: the options of `TokenRowConfig`."""

    ids_column: str | None = None
    ignore_text: bool = False
    input_dtype: str | None = None
    ignore_index: bool = False
    input_pad_id: int | Literal["none"] | None = None
    windows: bool | None = None
    truncated_at: int | None = None
    header_bytes: int | None = None
    noncanonical: Literal["keep", "drop"] | None = None


class ChatRecipe(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This part binds only the shards of conversations, so a new template does not outdate those of text."""

    template: str
    """A digest of the template and its variables."""
    date: str
    train_on: str
    adds_bos: bool
    drop_reasoning: bool = False
    masking: int = 1
    """The oldest version of the masking rules that gives these masks with this template."""


class SourceRecipe(msgspec.Struct, frozen=True, kw_only=True):
    """A source of a mixture: those documents of some inputs that meet a condition."""

    name: str | None
    """None for a source that is simply one of the inputs, since no path may enter a recipe."""
    origins: list[int]
    where: str | None
    max_epochs: float


class PhaseRecipe(msgspec.Struct, frozen=True, kw_only=True):
    name: str | None
    """None for the only phase of a mixture that lists no phases."""
    tokens: int | None
    """None asks for as many as the sources allow."""
    weights: list[float] | None
    """One for each source. None weights each source by its tokens."""


class MixtureRecipe(msgspec.Struct, frozen=True, kw_only=True):
    """Which documents `pack` takes, and how often."""

    sources: list[SourceRecipe]
    phases: list[PhaseRecipe]
    where: str | None
    exclude: str | None
    """A digest of what --exclude leaves out."""
    val_by: str | None
    own_types: list[list[Feature]] | msgspec.UnsetType = msgspec.UNSET
    """For each input, its own types of the columns that a condition reads and the output widens, if there are any."""


class PackRecipe(msgspec.Struct, frozen=True, kw_only=True):
    seq_len: int | None
    strategy: Strategy | None
    """None when documents are only shuffled."""
    seed: int
    val_fraction: float
    shard_tokens: int
    inputs: str
    """A digest of the input shards. Every packed shard depends on all of them."""
    shuffle_version: int
    mixture: MixtureRecipe | msgspec.UnsetType = msgspec.UNSET
    """It is left out if every document of the inputs is taken once."""


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that decide the bytes of the shards. Shards of two recipes never share an output."""

    tokenizer: dict[str, str]
    """The library with its major version, and a digest of each part of the tokenizer."""
    bos_id: int | None
    eos_id: int
    pad_id: int
    allow_special: list[str]
    text_column: str | None
    chat_column: str | None
    max_length: int | None
    pad_to: int | None
    format: FormatName
    dtype: Dtype
    shard_bytes: Count
    max_document_bytes: int
    max_unknown_share: float
    token_rows: TokenRows | None = None
    """None when the input is text."""
    converted_from: str | None = None
    """A digest of the tokenizer that made the input's ids, if that is another."""
    packing: PackRecipe | None = None
    prompt_column: list[str] = []
    completion_column: str | None = None
    system_column: str | None = None
    id_column: str | None = None
    text_template: str | None = None
    template_tokens: list[str] = []
    """The special tokens that the text template writes. They may therefore stand inside documents."""
    filters: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    """The setting of each filter that is on, by the name of its option."""
    kept_columns: list[Feature] | msgspec.UnsetType = msgspec.UNSET

    @property
    def metadata(self) -> pa.Schema:
        """The user's columns that the shards hold."""
        return from_features(self.kept_columns or [])

    def with_metadata(self, schema: pa.Schema) -> "Recipe":
        return msgspec.structs.replace(self, kept_columns=to_features(schema) or msgspec.UNSET)

    @property
    def seq_len(self) -> int | None:
        """The length of every row, if rows hold several documents."""
        return self.packing.seq_len if self.packing else None

    @property
    def mixture(self) -> MixtureRecipe | None:
        return (self.packing.mixture or None) if self.packing else None

    @property
    def row_length(self) -> int | None:
        """The length of every stored row, if rows are padded."""
        return self.seq_len or self.pad_to

    @property
    def is_split(self) -> bool:
        """Whether documents are held out for validation."""
        return bool(self.packing and self.packing.val_fraction)

    @classmethod
    def of(cls, config: DocumentConfig, identity: dict[str, str], special: SpecialTokens, dtype: Dtype) -> "Recipe":
        """Each field takes the value of the option of its name, or `run`'s default if the command has none."""
        options = attrs.asdict(RunConfig.take_from(config), recurse=False)
        filters = {name: options[name] for name in FILTERS if options[name] is not None}
        values: dict[str, Any] = {name: options[name] for name in cls.__struct_fields__ if name in options}
        values |= {
            "tokenizer": identity,
            "bos_id": special.bos.id if special.bos else None,
            "eos_id": special.eos.id,
            "pad_id": special.pad.id,
            "dtype": dtype,
            "shard_bytes": options["shard_bytes"] or USUAL_SHARD_BYTES,
            "allow_special": sorted(set(config.allow_special)),
            # A column named `text` is chosen whether or not it is asked for.
            "text_column": None if config.text_column == "text" else config.text_column,
            "max_length": options["max_length"] or options["pad_to"],
        }
        if isinstance(config, TokenRowConfig):
            values["token_rows"] = msgspec.convert(config, TokenRows, from_attributes=True)
        if filters:
            values["filters"] = filters
        return cls(**values)

    def digest(self) -> str:
        return digest(msgspec.json.encode(_digested(self), order="sorted"))

    def differences(self, stored: "Recipe") -> list[str]:
        """Describe each way in which this recipe differs from a stored one."""
        now, was = self._flat(), stored._flat()
        parts_now, parts_was = now.pop("tokenizer"), was.pop("tokenizer")
        if parts_now.get("library") != parts_was.get("library"):
            found = [f"the tokenizer's library was {parts_was.get('library')} and is now {parts_now.get('library')}"]
        else:
            found = [f"the tokenizer's {part} differs" for part in parts_now if parts_now[part] != parts_was.get(part)]
        changed = [name for name in now if name in was and now[name] != was[name]]
        return found + [f"{name} was {was[name]!r} and is now {now[name]!r}" for name in changed]

    def _flat(self) -> dict[str, Any]:
        values: dict[str, Any] = msgspec.structs.asdict(self) | {"filters": self.filters or {}}
        del values["kept_columns"]
        values["keep_columns"] = [f"{field.name}: {field.type}" for field in self.metadata]
        rows, values["the digest of --from-tokenizer"] = values.pop("token_rows"), values.pop("converted_from")
        if packing := values.pop("packing"):
            values |= msgspec.structs.asdict(packing)
            values["the inputs have changed: their digest"] = values.pop("inputs")
            values |= _mixture_settings(values.pop("mixture"))
        command = "pack" if packing else "repair" if rows else "run"
        return {"the command": command} | values | msgspec.structs.asdict(rows or TokenRows())


def _mixture_settings(mixture: MixtureRecipe | msgspec.UnsetType) -> dict[str, Any]:
    """Return the settings of a mixture as a user gives them. Without a mixture, these are the options' defaults."""
    settings: dict[str, Any] = dict.fromkeys(
        ["sources", "phases", "tokens", "weights", "where", "val_by", "the digest of --exclude"]
    )
    if not mixture:
        return settings | {"max_epochs": 1.0}
    settings |= {"where": mixture.where, "val_by": mixture.val_by, "the digest of --exclude": mixture.exclude}
    first = mixture.phases[0]
    if first.name is None:
        settings |= {"tokens": first.tokens, "weights": first.weights}
    else:
        settings["phases"] = msgspec.to_builtins(mixture.phases)
    if mixture.sources[0].name is None:
        return settings | {"max_epochs": mixture.sources[0].max_epochs}
    return settings | {"sources": msgspec.to_builtins(mixture.sources)}


def _digested(value: Any) -> Any:
    """Return a recipe, or a part of it, as plain data without the fields that have their defaults."""
    if not isinstance(value, msgspec.Struct):
        return value
    always = _ALWAYS_DIGESTED.get(type(value).__name__, set())
    kept = {}
    for name, default in _defaults(type(value)).items():
        if name in always or getattr(value, name) != default:
            kept[name] = _digested(getattr(value, name))
    return kept


@cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """Map each field to its default, which is `msgspec.NODEFAULT` for a required field."""
    return {
        field.name: field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        for field in msgspec.structs.fields(kind)
    }
