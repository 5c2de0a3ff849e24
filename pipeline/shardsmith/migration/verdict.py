"""Decide what a tokenizer change means for one dataset: nothing, new ids, or encoding some or all of it again."""

import re
from dataclasses import dataclass
from functools import cached_property

from shardsmith.build.templating import encoder_of_text
from shardsmith.chat.spec import Chat
from shardsmith.core.recipe import Recipe
from shardsmith.core.results import Token, Verdict
from shardsmith.dataset.schema import ManifestHeader
from shardsmith.formats import FORMATS
from shardsmith.migration.change import Change, compare
from shardsmith.tokenizer.encoder import Encoder

_REWRITES = re.compile(r"[|.]\s*(replace|translate|upper|lower|title|capitalize|swapcase|format)\b")


@dataclass(frozen=True)
class Setup:
    """The tokenizer, recipe and chat template before a migration, or after it."""

    encoder: Encoder
    recipe: Recipe
    chat: Chat | None

    @cached_property
    def text_encoder(self) -> Encoder:
        """The encoder of the text that the readers give, in which a template's special tokens are sentinels."""
        return encoder_of_text(self.encoder, self.recipe)


@dataclass(frozen=True)
class Judgement:
    """The verdict on a change, with its reasons and the kinds of row that must be encoded again."""

    verdict: Verdict
    reasons: list[str]
    change: Change
    redo_chat: bool
    """Whether every conversation must be rendered again."""
    redo_inexact: bool
    redo_template: bool
    """Whether the text template has other special tokens now. Only the sources show which text came from it."""

    @property
    def holds(self) -> bool:
        return self.verdict in ("identical", "metadata")

    @property
    def may_copy(self) -> bool:
        """Whether the old shards can be copied as they are."""
        return self.holds and not self.change.decodes_otherwise


def _describe(token: Token | None) -> str:
    return f"{token.text!r} = {token.id}" if token else "none"


def judge_change(manifest: ManifestHeader, old: Setup, new: Setup, will_write: bool) -> Judgement:
    change = compare(old.encoder, new.encoder)
    reasons = list(change.reasons)
    library = old.encoder.backend.identity()["library"]
    if manifest.recipe.tokenizer.get("library") != library:
        # Libraries differ only on rare characters, so the shards stay valid. But a new output names this library.
        change.everything |= will_write
        reasons.append(
            f"the shards were made with {manifest.recipe.tokenizer.get('library')} and this is {library}, "
            "so a new output would have every document encoded again"
        )

    was, now = old.encoder.spec.special, new.encoder.spec.special
    roles = {"BOS": (was.bos, now.bos), "EOS": (was.eos, now.eos), "pad": (was.pad, now.pad)}
    changed = {role: (_describe(a), _describe(b)) for role, (a, b) in roles.items() if _describe(a) != _describe(b)}
    reasons += [f"{role} was {before} and is {after}" for role, (before, after) in changed.items()]
    new_edge_ids = (old.recipe.bos_id, old.recipe.eos_id) != (new.recipe.bos_id, new.recipe.eos_id)
    repadded = bool(old.recipe.pad_to) and old.recipe.pad_id != new.recipe.pad_id
    if retyped := old.recipe.dtype != new.recipe.dtype:
        reasons.append(f"ids were stored as {old.recipe.dtype} and will be {new.recipe.dtype}")
    # If a text held its own BOS or EOS, that token was merged with the added one.
    edges = [token.text for token in (was.bos, was.eos, now.bos, now.eos) if token]
    new_edge_tokens = "BOS" in changed or "EOS" in changed
    redo_inexact = new_edge_tokens and not set(edges).isdisjoint(old.recipe.allow_special)

    written, writes = set(old.recipe.template_tokens), set(new.recipe.template_tokens)
    if old.recipe.packing:
        # A packed output has the tokens of all its inputs' templates, but the template of only one.
        writes |= written & new.encoder.reserved.keys()
    redone = written ^ writes
    if [token and token.text for token in (was.bos, was.eos)] != [token and token.text for token in (now.bos, now.eos)]:
        redone |= written.intersection(edges)
    if redone or written & change.special:
        change.everything = True
        reasons.append(
            f"the text template writes {min(redone or written & change.special)!r}, which has another role or rule"
        )

    redo_chat = chat_renumbered = False
    if old.chat and new.chat:
        chat_reasons, chat_renumbered = _compare_chat(old.chat, new.chat, change.special)
        reasons += chat_reasons
        # The shards still suit the tokenizer. But a new output has the masks of a fresh run.
        is_outdated = manifest.chat is not None and manifest.chat.masking != old.chat.recipe.masking
        if is_outdated:
            reasons.append(
                "the conversations were masked by earlier rules, so a new output would have them masked again"
            )
        adds_edges = FORMATS[old.recipe.format].scans_for_eos or old.chat.recipe.adds_bos
        # A turn that was too long may now fit, and the shards hold nothing of that turn.
        may_fit_more = change.is_partial and bool(old.recipe.max_length)
        redo_chat = bool(chat_reasons) or (new_edge_tokens and adds_edges) or may_fit_more
        redo_chat |= is_outdated and will_write
    has_text = not manifest.chat or manifest.conversations < manifest.counts.kept

    verdict: Verdict = "metadata" if reasons else "identical"
    if change.everything or (redo_chat and not has_text):
        verdict = "retokenize"
    elif change.is_partial or redo_chat or redo_inexact:
        verdict = "partial"
    elif change.renumbered or chat_renumbered or (new_edge_ids and has_text) or repadded or retyped:
        verdict = "remap"
    return Judgement(verdict, reasons, change, redo_chat, redo_inexact, redo_template=bool(redone))


def _compare_chat(old: Chat, new: Chat, special: set[str]) -> tuple[list[str], bool]:
    """Return what may change a rendering or its mask, and whether a token that the template writes has a new id."""
    reasons = ["the chat template or its settings differ"] if old.recipe != new.recipe else []
    differing = special | (old.tokens.keys() ^ new.tokens.keys()) | (old.stops ^ new.stops)
    if written := sorted(text for text in differing if _may_write(old, text)):
        reasons.append(f"the chat template may write {written[0]!r}, which has another role or rule")
    moved = (text for text in old.tokens.keys() & new.tokens.keys() if old.tokens[text] != new.tokens[text])
    return reasons, any(_may_write(old, text) for text in moved)


def _may_write(chat: Chat, token: str) -> bool:
    """Return whether a template can produce a special token.

    It can if its source contains the token, or both its beginning and its end, as in `'<|' + role + '|>'`, or if it
    rewrites text.
    """
    source = "\n".join([*chat.source.templates.values(), *map(str, chat.source.variables.values())])
    if token in source or re.search(r"\\[uUxN0-7]", source):
        return True
    starts = "|".join(re.escape(token[:cut]) for cut in range(1, len(token)))
    ends = "|".join(re.escape(token[cut:]) for cut in range(1, len(token)))
    if re.search(f"({starts})['\"{{%]", source) and re.search(f"(['\"}}]|%\\w)({ends})", source):
        return True
    return bool(_REWRITES.search(source)) and token[:1] in chat.sentinels.token_pattern.sub("", source)
