"""Compare two lists of BPE merges, ignoring the differences that cannot affect any text."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from shardsmith.tokenizer.canonical_spec import Merge


class MergeChange(NamedTuple):
    """The merges that differ. A merge that has moved counts as both removed and added."""

    removed: list[Merge]
    added: list[Merge]
    appended: bool
    """Whether the added merges all come last, so that they can only join tokens that the other merges leave."""


def join(merge: Merge, prefix: str) -> str:
    return merge[0] + merge[1].removeprefix(prefix)


def _sorted_by_token(merges: list[Merge], prefix: str) -> list[Merge]:
    """Sort adjacent merges that make the same token. Only one of them can ever apply, so their order is free."""
    return [merge for _, group in itertools.groupby(merges, lambda m: join(m, prefix)) for merge in sorted(group)]


def effective(merges: list[Merge]) -> list[Merge]:
    """Return the merges that can ever apply. Inside any text, a token forms just as it does when it stands alone."""
    ranks = {merge: rank for rank, merge in enumerate(merges)}
    never = len(merges)
    last_steps = set()
    for token in dict.fromkeys(left + right for left, right in merges):
        parts = list(token)
        while len(parts) > 2:
            options = [ranks.get(pair, never) for pair in itertools.pairwise(parts)]
            if (best := min(options)) == never:
                break
            at = options.index(best)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        last_steps.add(tuple(parts))
    return [merge for merge in merges if merge in last_steps]


def compare(old: list[Merge], new: list[Merge], prefix: str, may_reduce: bool) -> MergeChange:
    """Find the merges that differ. `may_reduce` allows `effective`, which takes a second and needs plain tokens."""
    if old == new:
        return MergeChange([], [], True)
    # The library decides which of two equal merges counts, so a repeated merge is taken to have moved.
    repeated = {merge for merges in (old, new) for merge, count in Counter(merges).items() if count > 1}
    if not repeated:
        old, new = _sorted_by_token(old, prefix), _sorted_by_token(new, prefix)
        if old != new and may_reduce:
            old, new = effective(old), effective(new)
    shared = (set(old) & set(new)) - repeated
    before, after = ([merge for merge in merges if merge in shared] for merges in (old, new))
    start = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (these are lists, not paths)
    end = len(before) - len(os.path.commonprefix([before[::-1], after[::-1]]))  # noqa: RUF071
    shared -= set(before[start:end])
    added = [merge for merge in new if merge not in shared]
    return MergeChange([merge for merge in old if merge not in shared], added, new[len(shared) :] == added)


def built_from(tokens: Iterable[str], merges: list[Merge], prefix: str) -> set[str]:
    """Return these tokens, and every token that merges may build from one of them."""
    found, count = set(tokens), 0
    while len(found) > count:
        count = len(found)
        for merge in merges:
            if merge[0] in found or merge[1] in found:
                found.add(join(merge, prefix))
    return found
