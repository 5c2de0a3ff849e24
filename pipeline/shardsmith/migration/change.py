"""Compare two tokenizers by their specifications, and say which texts they may encode differently.

The answer is sound: a document that shows none of the signs in `Change` has the same tokens under both.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from shardsmith.core.batch import Ids
from shardsmith.core.errors import some_of
from shardsmith.migration import merges
from shardsmith.tokenizer.canonical_spec import CanonicalSpec
from shardsmith.tokenizer.encoder import Encoder

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


@dataclass
class Change:
    """The differences between two tokenizers, and the signs of a document that they may encode differently."""

    id_map: Ids
    """For each old id, the new id of the same token, or -1."""
    reasons: list[str] = field(default_factory=list)
    everything: bool = False
    """Whether every document must be encoded again."""
    renumbered: bool = False
    decodes_otherwise: bool = False
    tainted: set[int] = field(default_factory=set)
    """Old ids that the new tokenizer may not produce from the same text."""
    needles: set[bytes] = field(default_factory=set)
    """Text on which a new token or merge may act."""
    pairs: set[tuple[int, int]] = field(default_factory=set)
    """Old ids that a new merge joins."""
    special: set[str] = field(default_factory=set)
    """Special tokens that were added or removed, or that now absorb other whitespace."""
    inexact: bool = False
    """Whether normalization may have hidden a needle, so that every row that is not `exact` is affected."""

    @property
    def is_partial(self) -> bool:
        return bool(self.tainted or self.needles or self.pairs or self.inexact)

    def note(self, count: int | Collection[str], what: str) -> None:
        """Add a reason from a number or a collection of tokens, unless there are none."""
        if not count:
            return
        if isinstance(count, int):
            self.reasons.append(f"{count:,} {what}")
        else:
            self.reasons.append(f"{len(count):,} {what}: {some_of(map(repr, sorted(count)), 3)}")


def compare(old: Encoder, new: Encoder) -> Change:
    was, now = old.backend.canonical_spec(), new.backend.canonical_spec()
    change = Change(_map_ids(old, new, was, now))
    # If only one tokenizer has some stage, that explains every other difference.
    steps = sorted(was.pipeline.keys() ^ now.pipeline.keys()) or was.pipeline
    change.reasons += [f"the {step} differs" for step in steps if was.pipeline.get(step) != now.pipeline.get(step)]
    if change.reasons:
        change.everything = True
        return change
    if was.decoder != now.decoder:
        change.decodes_otherwise = True
        change.reasons.append("the decoder differs, which changes no id")
    # Text never encodes to a special token, even if the model's vocabulary holds that token.
    before, after = was.vocabulary.keys() - old.reserved.keys(), now.vocabulary.keys() - new.reserved.keys()
    if was.model != now.model or before != after:
        _compare_models(change, new, was, now, before, after)
    _compare_added(change, old, new, was, now)
    if old.backend.unknown_id is not None and change.is_partial:
        change.tainted.add(old.backend.unknown_id)

    matched = [rule["id"] for text, rule in was.added.items() if text not in old.reserved]
    used = np.array([*(was.vocabulary[text] for text in before), *matched, *old.unknown], np.int64)
    moved = int(np.count_nonzero((change.id_map[used] != used) & (change.id_map[used] >= 0)))
    change.renumbered = moved > 0
    change.note(moved, "token(s) have other ids")
    return change


def _map_ids(old: Encoder, new: Encoder, was: CanonicalSpec, now: CanonicalSpec) -> Ids:
    id_map = np.full(old.backend.size, -1, np.int32)
    if was.vocabulary == now.vocabulary:
        ids = np.fromiter(was.vocabulary.values(), np.int32)
        id_map[ids] = ids
    else:
        id_map[list(was.vocabulary.values())] = [now.vocabulary.get(text, -1) for text in was.vocabulary]
    for text, rule in was.added.items():
        id_map[rule["id"]] = now.added[text]["id"] if text in now.added else now.vocabulary.get(text, -1)
    if old.backend.unknown_id is not None and new.backend.unknown_id is not None:
        id_map[old.backend.unknown_id] = new.backend.unknown_id
    return id_map


def _compare_models(
    change: Change, new: Encoder, was: CanonicalSpec, now: CanonicalSpec, before: set[str], after: set[str]
) -> None:
    gone, come = before - after, after - before
    change.note(come, "token(s) were added to the vocabulary")
    change.note(gone, "token(s) were removed from the vocabulary")
    if was.settings["type"] == "BPE":
        gone, come = _compare_merges(change, was, now, before, after)
    elif was.settings["type"] == "Unigram":
        # The lowest score sets the cost of an unknown character.
        rescored = sum(was.scores[text] != now.scores[text] for text in before & after)
        change.everything |= bool(rescored) or min(was.scores.values()) != min(now.scores.values())
        change.note(rescored, "token(s) have other scores")
    change.tainted |= {was.vocabulary[text] for text in gone if text in was.vocabulary}
    ids = np.array([now.vocabulary[text] for text in come], np.int64)
    change.needles |= set(new.vocabulary.decode_bytes(ids, np.arange(len(ids) + 1)).to_pylist()) if come else set()


def _compare_merges(
    change: Change, was: CanonicalSpec, now: CanonicalSpec, before: set[str], after: set[str]
) -> tuple[set[str], set[str]]:
    """Return the old tokens that may no longer form, and the new tokens that may form wherever their text is."""
    prefix, suffix = (was.settings.get(name) or "" for name in ("continuing_subword_prefix", "end_of_word_suffix"))

    def is_symbol(text: str) -> bool:
        return len(text.removeprefix(prefix).removesuffix(suffix)) <= 1 or bool(_BYTE_TOKEN.fullmatch(text))

    hidden = (was.vocabulary.keys() - before) ^ (now.vocabulary.keys() - after)
    if hidden and any(not hidden.isdisjoint((*m, merges.join(m, prefix))) for m in (*was.merges, *now.merges)):
        change.everything = True
        change.reasons.append("a token that merges make or use is special in only one of them")
    is_plain = not (prefix or suffix or was.settings.get("byte_fallback"))
    found = merges.compare(was.merges, now.merges, prefix, may_reduce=is_plain and before == after)
    change.note(len(found.added), "merge(s) were added or moved")
    change.note(len(found.removed), "merge(s) were removed or moved")

    # With `ignore_merges`, a word that is a token becomes that token, even one that no merges lead to.
    whole = [bool(spec.settings.get("ignore_merges")) for spec in (was, now)]
    gone = {text for text in before - after if whole[0] or is_symbol(text)}
    come = {text for text in after - before if whole[1] or is_symbol(text)}
    if whole[0] != whole[1]:
        shorter = min(was.merges, now.merges, key=len)
        made = {left + right for left, right in merges.effective(shorter)} if is_plain else set()
        unreached = {text for text in before & after if text not in made and not is_symbol(text)}
        (gone if whole[0] else come).update(unreached)
        change.note(len(unreached), "token(s) are matched as whole words in only one of them")
    gone |= {merges.join(merge, prefix) for merge in found.removed}
    if found.appended:
        known = was.vocabulary
        change.pairs |= {(known[left], known[right]) for left, right in found.added if left in known and right in known}
    else:
        come |= {merges.join(merge, prefix) for merge in found.added}
    return merges.built_from(gone, was.merges, prefix), come


def _compare_added(change: Change, old: Encoder, new: Encoder, was: CanonicalSpec, now: CanonicalSpec) -> None:
    (before, was_special), (after, now_special) = _added_rules(was, old), _added_rules(now, new)
    change.special = _differing_keys(was_special, now_special)
    different = _differing_keys(before, after)
    change.note(different - before.keys(), "added token(s) are now matched in text")
    change.note(different - after.keys(), "added token(s) are no longer matched in text")
    change.note(different & before.keys() & after.keys(), "added token(s) are matched by other rules")
    change.note(new.reserved.keys() - old.reserved.keys(), "special token(s) are new")
    change.note(old.reserved.keys() - new.reserved.keys(), "special token(s) are gone")
    change.note(change.special & was_special.keys() & now_special.keys(), "special token(s) are matched by other rules")
    change.tainted |= {was.added[text]["id"] for text in different & before.keys()}
    # The library finds special tokens before it passes over them, so one may hide a token that it overlaps.
    others = before.keys() | after.keys()
    hiding = {text for text in change.special if any(_overlap(text, each) for each in others)}
    if texts := sorted((different & after.keys()) | hiding):
        forms = [*(text.encode() for text in texts), *old.backend.normalize(texts)]
        for form in forms + [form.replace("▁".encode(), b" ") for form in forms]:
            change.needles.add(b"".join(form.split()) if old.backend.drops_whitespace else form.strip() or form)
        change.inexact = not old.is_lossless


def _added_rules(spec: CanonicalSpec, encoder: Encoder) -> tuple[dict[str, object], dict[str, object]]:
    """Return the matching rules, without ids, of the added tokens that text can produce, and of the special ones."""
    rules = {text: rule | {"id": None} for text, rule in spec.added.items()}
    special = {text for text, rule in rules.items() if rule["special"] or text in encoder.reserved}
    return {text: rules[text] for text in rules.keys() - special}, {text: rules[text] for text in special}


def _differing_keys(before: dict[str, object], after: dict[str, object]) -> set[str]:
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


def _overlap(first: str, second: str) -> bool:
    ends = range(1, min(len(first), len(second)))
    return first in second or second in first or any(first[:n] == second[-n:] or second[:n] == first[-n:] for n in ends)
