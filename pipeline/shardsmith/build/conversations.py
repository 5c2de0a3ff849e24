"""Prepare a run for conversations, or refuse it before any work."""

import shlex
from dataclasses import replace
from functools import partial

import attrs
import msgspec

from shardsmith.build.pipeline import Pipeline
from shardsmith.build.plan import Plan
from shardsmith.build.sink import formats_with_masks
from shardsmith.build.text_pipeline import text_steps
from shardsmith.chat.encoder import ChatEncoder
from shardsmith.chat.setup import find_chat
from shardsmith.chat.spec import Chat
from shardsmith.chat.stored import usable_chat
from shardsmith.config.command_line import command_line
from shardsmith.config.commands import WriteConfig
from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.errors import ConfigError
from shardsmith.core.recipe import ChatRecipe
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import TOKENIZER
from shardsmith.formats import FORMATS
from shardsmith.steps.turns import SPLIT_BY_EOS
from shardsmith.storage import Location
from shardsmith.tokenizer.encoder import Encoder

_SETTINGS = {
    "template": "the template or its variables",
    "date": "--chat-date",
    "train_on": "--train-on",
    "adds_bos": "--bos",
    "drop_reasoning": "--drop-reasoning",
}


def with_chat(pipeline: Pipeline, plan: Plan, config: WriteConfig, output: Location) -> tuple[Pipeline, Chat | None]:
    """Add a chat encoder if any input holds conversations. Return the pipeline, and the template to store."""
    earlier = plan.finished.chats
    first = next((unit for unit in plan.units if unit.layout.columns.needs_template), None)
    if not (first or earlier):
        return pipeline, find_chat(pipeline.encoder, config) if config.chat_template else None
    chat = find_chat(pipeline.encoder, config)
    pipeline = for_conversations(pipeline, chat, str(first.file.location if first else output))
    assert chat
    refuse_another_template(earlier, chat, output, command_line("run", attrs.evolve(config, dry_run=False)))
    return pipeline, chat


def refuse_another_template(earlier: set[ChatRecipe], chat: Chat, output: Location, redo: str | None = None) -> None:
    """Refuse to add conversations to others that have another recipe. `redo` is the command for a new output."""
    for old in earlier - {chat.recipe}:
        was, now = msgspec.structs.asdict(old), msgspec.structs.asdict(chat.recipe)
        if changed := [words for name, words in _SETTINGS.items() if now[name] != was[name]]:
            raise ConfigError(
                f"The conversations in {output} were made with another recipe: {' and '.join(changed)} changed. "
                "Shards of two recipes never mix. Use the earlier settings, or a new output folder."
            )
        raise ConfigError(
            f"The conversations in {output} were masked by earlier rules, which train other tokens with this chat "
            "template. The two kinds of mask never mix. "
            f"Redo the output in a new folder: {redo or _migrate_command(output)}"
        )


def _migrate_command(output: Location) -> str:
    return shlex.join(["shardsmith", "migrate", str(output), "-o", "NEW_OUTPUT", "-t", str(output / TOKENIZER)])


def notes_on_masks(output: DatasetReader, encoder: Encoder, config: TokenizerConfig) -> list[str]:
    """Say so if today's rules would mask an output's conversations otherwise. `config` is what made it."""
    stored = output.head.chat
    chat = usable_chat(encoder, config) if stored else None
    if not (stored and chat) or stored.masking >= chat.recipe.masking:
        return []
    remedy = f"To mask them again: {_migrate_command(output.folder)}"
    if output.head.recipe.packing:
        remedy = "To mask them again, migrate the outputs that it was packed from, then pack those."
    return [
        "The conversations were masked by earlier rules. With this chat template, today's rules train other tokens: "
        f"all that the model must write after the generation prompt. {remedy}"
    ]


def for_conversations(pipeline: Pipeline, chat: Chat | None, where: str) -> Pipeline:
    if chat is None:
        raise ConfigError(
            f"{where} holds conversations, but {pipeline.encoder.spec.name} has no chat template. "
            "Give one with --chat-template; `none` joins prompt and completion as they are, and adds EOS."
        )
    kind = FORMATS[pipeline.recipe.format]
    if not kind.holds_mask and chat.recipe.train_on != "all":
        raise ConfigError(
            f"The {kind.name} format holds no loss mask, so the user's turns would be trained too. "
            f"Add --train-on all if that is meant, or choose another --format: {formats_with_masks()}."
        )
    encoder = ChatEncoder(chat, pipeline.encoder)
    sample, fault = encoder.encode_sample({"prompt": "Hi!", "completion": "Hello."})
    if fault:
        raise ConfigError(
            f"The chat template ({chat.origin}) fails on a plain conversation: {fault}. "
            "Give another with --chat-template."
        )
    if kind.scans_for_eos and pipeline.recipe.eos_id in sample.ids[:-1]:
        raise ConfigError(f"With this template, every row is {SPLIT_BY_EOS}")
    return replace(pipeline, steps=partial(text_steps, pipeline.encoder, pipeline.recipe, encoder), chat=chat)
