"""Ready a run for conversations, or refuse it before any work."""

from dataclasses import replace

import msgspec

from shardsmith.chat.encoding import ChatEncoder
from shardsmith.chat.setup import Chat, find_chat
from shardsmith.errors import ConfigError
from shardsmith.execution.flow import Flow
from shardsmith.execution.plan import Plan
from shardsmith.execution.worker import formats_with_masks
from shardsmith.formats import FORMATS
from shardsmith.options import Settings
from shardsmith.recipe import ChatRecipe
from shardsmith.rules.turns import SPLIT_BY_EOS
from shardsmith.storage import Location


def with_chat(flow: Flow, plan: Plan, settings: Settings, output: Location) -> tuple[Flow, Chat | None]:
    """Also gives the template that the output is to keep, if that is not simply the tokenizer's."""
    earlier = plan.finished.chats
    first = next((unit for unit in plan.units if unit.layout.columns.needs_template), None)
    if not (first or earlier):
        return flow, find_chat(flow.encoder, settings) if settings["chat_template"] else None
    chat = find_chat(flow.encoder, settings)
    flow = for_conversations(flow, chat, str(first.file.location if first else output))
    assert chat
    refuse_another_template(earlier, chat, output)
    return flow, chat


def refuse_another_template(earlier: set[ChatRecipe], chat: Chat, output: Location) -> None:
    for old in earlier - {chat.recipe}:
        was, now = msgspec.structs.asdict(old), msgspec.structs.asdict(chat.recipe)
        names = {"template": "the template or its variables", "date": "--chat-date", "train_on": "--train-on"}
        changed = [names.get(name, "--bos") for name in now if now[name] != was[name]]
        raise ConfigError(
            f"The conversations in {output} were made with another recipe: {' and '.join(changed)} changed. "
            "Shards of two recipes never mix. Use the earlier settings, or a new output folder."
        )


def for_conversations(flow: Flow, chat: Chat | None, where: str) -> Flow:
    if chat is None:
        raise ConfigError(
            f"{where} holds conversations, but {flow.encoder.spec.name} has no chat template. "
            "Give one with --chat-template; `none` joins prompt and completion as they are, and adds EOS."
        )
    kind = FORMATS[flow.recipe.format]
    if not kind.holds_mask and chat.recipe.train_on != "all":
        raise ConfigError(
            f"The {kind.name} format holds no loss mask, so the user's turns would be trained too. "
            f"Add --train-on all if that is meant, or choose another --format: {formats_with_masks()}."
        )
    encoder = ChatEncoder(chat, flow.encoder)
    sample, fault = encoder.sample(turns=1)
    if fault:
        raise ConfigError(
            f"The chat template ({chat.origin}) fails on a plain conversation: {fault}. "
            "Give another with --chat-template."
        )
    if kind.scans_for_eos and flow.recipe.eos_id in sample.ids[:-1]:
        raise ConfigError(f"With this template, every row is {SPLIT_BY_EOS}")
    return replace(flow, chat=encoder)
