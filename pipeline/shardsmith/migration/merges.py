"""What differs between two lists of BPE merges, beyond what cannot affect any text."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from shardsmith.tokenizer.canonical_spec import Merge


class MergeChange(NamedTuple):
    """A merge that has moved is both removed and added."""

    removed: list[Merge]
    added: list[Merge]
    appended: bool
    """Whether the added ones all come last, so that they can only join the tokens that the others leave."""


def joined(merge: Merge, prefix: str) -> str:
    return merge[0] + merge[1].removeprefix(prefix)


def _sorted_by_token(merges: list[Merge], prefix: str) -> list[Merge]:
    """Of the merges that make one token, only one can ever apply, so their order among themselves is free."""
    return [merge for _, group in itertools.groupby(merges, lambda m: joined(m, prefix)) for merge in sorted(group)]


def effective(merges: list[Merge]) -> list[Merge]:
    """The merges that can apply. Wherever a token forms, it forms as it does when it stands alone."""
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
    """`may_reduce` says that tokens are plain strings of characters, and that it is worth a second of work."""
    if old == new:
        return MergeChange([], [], True)
    # Which of two equal merges counts is the library's affair, so such a merge is taken to have moved.
    repeated = {
        m for merges in (old, new) if len(set(merges)) < len(merges) for m, n in Counter(merges).items() if n > 1
    }
    if not repeated:
        old, new = _sorted_by_token(old, prefix), _sorted_by_token(new, prefix)
    if old != new and may_reduce and not repeated:
        old, new = effective(old), effective(new)
    shared = (set(old) & set(new)) - repeated
    before, after = ([merge for merge in merges if merge in shared] for merges in (old, new))
    start = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (these are lists, not paths)
    end = len(before) - len(os.path.commonprefix([before[::-1], after[::-1]]))  # noqa: RUF071
    shared -= set(before[start:end])
    added = [merge for merge in new if merge not in shared]
    return MergeChange([merge for merge in old if merge not in shared], added, new[len(shared) :] == added)


def built_from(tokens: Iterable[str], merges: list[Merge], prefix: str) -> set[str]:
    """These tokens, and all that may have one of them as a part."""
    found, count = set(tokens), 0
    while len(found) > count:
        count = len(found)
        for merge in merges:
            if merge[0] in found or merge[1] in found:
                found.add(joined(merge, prefix))
    return found
