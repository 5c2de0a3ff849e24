"""Check that the inputs of `pack` go together, and work out the recipe of the packed output."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from shardsmith.build.sink import no_room_for_masks
from shardsmith.config.commands import PackConfig
from shardsmith.config.options import FormatName
from shardsmith.core.errors import ConfigError, some_of
from shardsmith.core.metadata import unify
from shardsmith.core.recipe import MixtureRecipe, PackRecipe, Recipe, TokenRows
from shardsmith.dataset.lineage import inputs_digest
from shardsmith.dataset.reader import DatasetReader, overlap
from shardsmith.dataset.schema import TOKENIZER
from shardsmith.dataset.writer import lasting_size
from shardsmith.formats import FORMATS
from shardsmith.formats.base import Format, ShardSpec
from shardsmith.packing.duplicates import refuse_duplicates
from shardsmith.packing.exclusion import Exclusions, find_exclusions
from shardsmith.packing.mixture.budget import check_budget, compute_targets
from shardsmith.packing.mixture.own_types import with_own_types
from shardsmith.packing.mixture.recipe import (
    check_columns,
    describe_mixture,
    list_inputs,
    source_names,
    takes_everything_once,
)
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
    exclusions: Exclusions
    mixture: MixtureRecipe
    """It is in the recipe too, unless it takes every document once."""
    allows_overlap: bool
    """Whether a document may belong to several sources."""

    @property
    def source_names(self) -> list[str]:
        return source_names(self.mixture, self.outputs)

    @property
    def mixture_recipe(self) -> Recipe:
        """The recipe with its mixture, which a dry run surveys even if it takes every document once."""
        packing = msgspec.structs.replace(self.packing, mixture=self.mixture)
        return msgspec.structs.replace(self.spec.recipe, packing=packing)

    @property
    def listed_tokens(self) -> list[int]:
        return _listed_tokens(self.mixture, self.outputs)


def examine(config: PackConfig, target: Location | None) -> Packable:
    """Open the inputs, and refuse any that do not go together. Nothing is written."""
    folders, mixture_sources = list_inputs(config)
    outputs = [_open(folder, target) for folder in folders]
    lead = next((output for output in outputs if output.head.chat), outputs[0])
    _refuse_mixing(outputs, lead, config)
    name = _format(outputs, config)
    tokenizer = load_frozen(lead, config.pad).spec
    metadata = unify((str(output.folder), output.head.recipe.metadata) for output in outputs)
    exclusions = find_exclusions(config.exclude, config.input_storage_options, outputs)
    mixture = describe_mixture(config, mixture_sources, exclusions.digest)
    check_columns(mixture, outputs, metadata)
    mixture = with_own_types(mixture, [output.head.recipe.metadata for output in outputs], metadata)
    if not config.allow_duplicates:
        refuse_duplicates(outputs, exclusions.deduplicated)
    listed = _listed_tokens(mixture, outputs)
    if not (config.val_fraction or mixture.exclude or mixture.where or any(each.where for each in mixture.sources)):
        # The manifests tell what the sources have, so a budget that is too large is refused without a survey.
        check_budget(mixture, listed, source_names(mixture, outputs))
    most_tokens = sum(map(sum, compute_targets(mixture, [max(tokens, 1) for tokens in listed])))
    kind, heads = FORMATS[name], [output.head for output in outputs]
    sources = [shard for origin, output in enumerate(outputs) for shard in _list_shards(origin, output, exclusions)]
    packing = PackRecipe(
        seq_len=config.seq_len,
        strategy=(config.strategy or "best-fit") if config.seq_len else None,
        seed=config.seed,
        val_fraction=config.val_fraction,
        shard_tokens=_shard_tokens(config, target, kind, most_tokens),
        inputs=inputs_digest([output.manifest for output in outputs]),
        shuffle_version=SHUFFLE_VERSION,
        mixture=msgspec.UNSET if takes_everything_once(mixture) else mixture,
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
        template_tokens=sorted({token for head in heads for token in head.recipe.template_tokens}),
    ).with_metadata(metadata)
    masked = kind.holds_mask and (bool(packing.seq_len) or any(head.masked for head in heads))
    spec = ShardSpec(recipe, tokenizer.name, masked)
    return Packable(outputs, lead, sources, tokenizer, packing, spec, exclusions, mixture, config.allow_duplicates)


def _listed_tokens(mixture: MixtureRecipe, outputs: list[DatasetReader]) -> list[int]:
    """For each source, return the tokens of its inputs. It has these, unless documents are left out or held out."""
    return [sum(outputs[origin].head.counts.tokens for origin in source.origins) for source in mixture.sources]


def _list_shards(origin: int, output: DatasetReader, exclusions: Exclusions) -> Iterator[InputShard]:
    shards = output.manifest.shards
    excluded = exclusions.by_shard(origin, output) if len(exclusions.sequences[origin]) else [None] * len(shards)
    for number, shard in enumerate(shards):
        file, recipe = output.input(shard), output.head.recipe
        yield InputShard(file, recipe, origin, shard.documents, shard.tokens, number, excluded[number])


def _shard_tokens(config: PackConfig, target: Location | None, kind: Format, tokens: int) -> int:
    if config.shard_tokens and config.shard_tokens > kind.most_tokens:
        raise ConfigError(
            f"A {kind.name} shard can be planned for {kind.most_tokens:,} tokens at most. Lower --shard-tokens."
        )
    default = min(default_shard_tokens(tokens), kind.most_tokens)
    if config.shard_tokens or target is None:
        return config.shard_tokens or default
    return lasting_size(target, lambda old: old.packing.shard_tokens if old.packing else None, default)


def _open(folder: Location, target: Location | None) -> DatasetReader:
    output = DatasetReader(folder)
    if target and overlap(folder, target):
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
