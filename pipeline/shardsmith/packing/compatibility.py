"""Check that the inputs of `pack` go together, and work out the recipe of the packed output."""

import shlex
from dataclasses import dataclass

import msgspec

from shardsmith.build.sink import no_room_for_masks
from shardsmith.config.commands import PackConfig
from shardsmith.config.options import FormatName
from shardsmith.core.errors import ConfigError, some_of
from shardsmith.core.metadata import unify
from shardsmith.core.recipe import PackRecipe, TokenRows
from shardsmith.dataset.lineage import inputs_digest
from shardsmith.dataset.reader import DatasetReader, overlap
from shardsmith.dataset.schema import TOKENIZER
from shardsmith.dataset.writer import lasting_size
from shardsmith.formats import FORMATS
from shardsmith.formats.base import Format, ShardSpec
from shardsmith.packing.duplicates import refuse_duplicates
from shardsmith.shuffle.partitioning import SHUFFLE_VERSION, InputShard, default_shard_tokens
from shardsmith.storage import Location
from shardsmith.tokenizer.encoder import Spec
from shardsmith.tokenizer.frozen import load_frozen


@dataclass(frozen=True)
class Packable:
    """The checked inputs of `pack`, and the description of the shards to write."""

    outputs: list[DatasetReader]
    lead: DatasetReader
    """The input whose tokenizer files and chat settings the packed output takes."""
    sources: list[InputShard]
    tokenizer: Spec
    packing: PackRecipe
    spec: ShardSpec


def examine(config: PackConfig, target: Location) -> Packable:
    """Open the inputs, and refuse any that do not go together. Nothing is written."""
    outputs = [_open(Location.of(url, config.input_storage_options), target) for url in config.inputs]
    lead = next((output for output in outputs if output.head.chat), outputs[0])
    _refuse_mixing(outputs, lead, config)
    name = _format(outputs, config)
    if not config.allow_duplicates:
        refuse_duplicates(outputs)
    kind, heads = FORMATS[name], [output.head for output in outputs]
    tokenizer = load_frozen(lead, config.pad).spec
    sources = [
        InputShard(output.input(shard), output.head.recipe, origin, shard.documents, shard.tokens)
        for origin, output in enumerate(outputs)
        for shard in output.manifest.shards
    ]
    packing = PackRecipe(
        seq_len=config.seq_len,
        strategy=(config.strategy or "best-fit") if config.seq_len else None,
        seed=config.seed,
        val_fraction=config.val_fraction,
        shard_tokens=_shard_tokens(config, target, kind, sum(head.counts.tokens for head in heads)),
        inputs=inputs_digest([output.manifest for output in outputs]),
        shuffle_version=SHUFFLE_VERSION,
    )
    same_format = all(head.recipe.format == name and head.recipe.dtype == lead.head.recipe.dtype for head in heads)
    dtype = config.dtype or (lead.head.recipe.dtype if same_format else None)
    recipe = msgspec.structs.replace(
        lead.head.recipe,
        pad_id=tokenizer.special.pad.id,
        max_length=None,
        pad_to=None,
        format=name,
        dtype=kind.dtype_for(lead.head.vocabulary_size, dtype),
        token_rows=TokenRows() if any(head.recipe.token_rows for head in heads) else None,
        packing=packing,
    ).with_metadata(unify((str(output.folder), output.head.recipe.metadata) for output in outputs))
    masked = kind.holds_mask and (bool(packing.seq_len) or any(head.masked for head in heads))
    return Packable(outputs, lead, sources, tokenizer, packing, ShardSpec(recipe, tokenizer.name, masked))


def _shard_tokens(config: PackConfig, target: Location, kind: Format, tokens: int) -> int:
    if config.shard_tokens and config.shard_tokens > kind.most_tokens:
        raise ConfigError(
            f"A {kind.name} shard can be planned for {kind.most_tokens:,} tokens at most. Lower --shard-tokens."
        )
    default = min(default_shard_tokens(tokens), kind.most_tokens)
    return config.shard_tokens or lasting_size(
        target, lambda old: old.packing.shard_tokens if old.packing else None, default
    )


def _open(folder: Location, target: Location) -> DatasetReader:
    output = DatasetReader(folder)
    if overlap(folder, target):
        raise ConfigError(f"The packed output must lie outside {folder}, which stays as it is. Choose another folder.")
    output.require_usable_by("pack")
    output.check_counts()
    return output


def _refuse_mixing(outputs: list[DatasetReader], lead: DatasetReader, config: PackConfig) -> None:
    for output in outputs:
        own, other, both = output.head, lead.head, f"{lead.folder} and {output.folder}"
        identity = other.recipe.tokenizer
        parts = [
            part for part in identity | own.recipe.tokenizer if identity.get(part) != own.recipe.tokenizer.get(part)
        ]
        if parts:
            raise ConfigError(
                f"{both} were made with different tokenizers, {other.tokenizer} and {own.tokenizer}, which differ in "
                f"their {some_of(parts)}. Bring them to one with `shardsmith migrate`, or pack them apart."
            )
        if differing := sorted(set(own.recipe.allow_special) ^ set(other.recipe.allow_special)):
            raise ConfigError(
                f"Only one of {both} takes {some_of(map(repr, differing))} in a text for a special token. "
                "Make them with the same --allow-special, or pack them apart."
            )
        roles = ["bos", "eos"]
        if config.seq_len and config.pad is None:
            roles.append("pad")
        for role in roles:
            ids = [getattr(head.recipe, f"{role}_id") for head in (other, own)]
            if ids[0] != ids[1]:
                remedy = (
                    "Choose one with --pad." if role == "pad" else f"Give them one with `shardsmith migrate --{role}`."
                )
                raise ConfigError(f"{both} have different {role.upper()} ids, {ids[0]} and {ids[1]}. {remedy}")
        if (
            own.chat
            and other.chat
            and (own.chat.template, own.chat.adds_bos) != (other.chat.template, other.chat.adds_bos)
        ):
            raise ConfigError(
                f"The conversations of {both} follow different chat templates. "
                "Give them one with `shardsmith migrate --chat-template`, or pack them apart."
            )
    _refuse_mixed_masks(outputs)


def _refuse_mixed_masks(outputs: list[DatasetReader]) -> None:
    versions = {
        output.head.chat.masking: output
        for output in outputs
        if output.head.chat and output.head.chat.train_on != "all"
    }
    if len(versions) > 1:
        old, new = versions[min(versions)].folder, versions[max(versions)].folder
        redo = shlex.join(["shardsmith", "migrate", str(old), "-o", "NEW_OUTPUT", "-t", str(old / TOKENIZER)])
        raise ConfigError(
            f"The conversations of {old} were masked by earlier rules than those of {new}, and the two differ for "
            f"this chat template. Redo the older output, then pack that: {redo}"
        )


def _format(outputs: list[DatasetReader], config: PackConfig) -> FormatName:
    own = {output.head.recipe.format for output in outputs}
    name = config.format or (own.pop() if len(own) == 1 else "parquet")
    kind = FORMATS[name]
    if config.seq_len and not kind.holds_rows:
        able = " or ".join(each.name for each in FORMATS.values() if each.holds_rows)
        raise ConfigError(
            f"The trainer of the {name} format cuts its own windows and reads no mask, so it would learn the padding. "
            f"Drop --seq-len to only shuffle and split, or choose --format {able}."
        )
    for output in outputs:
        head = output.head
        if not kind.holds_mask and head.counts.trained_tokens < head.counts.tokens:
            raise ConfigError(f"Cannot pack {output.folder}: {no_room_for_masks(name)}")
        if kind.scans_for_eos and head.recipe.format != name and (head.conversations or head.masked):
            raise ConfigError(
                f"The trainer of the {name} format finds documents by EOS, with which the conversations of "
                f"{output.folder} may not end. Convert them first: shardsmith repair {output.folder} -o NEW_OUTPUT "
                f"-t {output.folder} --format {name} --eos TOKEN, with a token that ends no turn."
            )
    return name
