"""Shards that stand out from the rest. Only what breaks a trainer is a fault; text may differ for good reasons."""

import shlex
import statistics
from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardsmith.audit.inspection import ShardStats
from shardsmith.build.pipeline import Unit
from shardsmith.core.errors import some_of
from shardsmith.core.results import Finding
from shardsmith.formats import FORMATS
from shardsmith.tokenizer.encoder import Encoder

Shards = list[tuple[Unit, ShardStats]]
"""Each shard's first unit, and what was seen in all of its units."""

NEARLY_ALL = 0.9
# A ratio of two counts, and how many times larger or smaller than the median it must be.
_RATIOS = {"bytes per token": ("reencoded_bytes", "reencoded", 2), "tokens per document": ("tokens", "rows", 20)}
_FEWEST_DOCUMENTS = 20


def is_opened(seen: ShardStats) -> bool:
    """Whether its documents start with a BOS, or with an EOS that serves as one."""
    leading = seen.marks["leading_eos_removed"].rows if "leading_eos_removed" in seen.marks else 0
    return seen.counts["rows"] > 1 and seen.counts["opened"] + leading >= NEARLY_ALL * seen.counts["rows"]


def odd_openings(shards: Shards, encoder: Encoder, repair: str) -> Iterator[Finding]:
    """Where the tokenizer adds no BOS, documents may have one or not, but all alike."""
    shards = [(unit, seen) for unit, seen in shards if not seen.counts["conversations"]]
    opened = [seen.source for _, seen in shards if is_opened(seen)]
    plain = [seen.source for _, seen in shards if seen.counts["rows"] > 1 and not is_opened(seen)]
    if not (opened and plain):
        return
    roles = encoder.roles
    text = encoder.backend.id_to_token(roles.eos if roles.opener is None else roles.opener) or ""
    odd, kind, words = (
        (plain, "missing_bos", "do not start") if len(opened) >= len(plain) else (opened, "extra_bos", "start")
    )
    for source in odd:
        cause = f"its documents {words} with BOS {text!r}, unlike those of the other shards"
        yield Finding(kind=kind, shard=source, document=0, cause=cause, remedy=f"{repair} --bos {shlex.quote(text)}")


def odd_layouts(shards: Shards, repair: str) -> Iterator[Finding]:
    """A trainer is told one format and one width for a whole folder. Few read each file's own width."""
    folders: dict[tuple[str, str], dict[str, str]] = {}
    for unit, seen in shards:
        if (shard := unit.layout.binary) and shard.tokens:
            width = "" if FORMATS[shard.format].mixes_widths else f" with {8 * np.dtype(shard.dtype).itemsize}-bit ids"
            mask = " and a loss mask" if unit.layout.has_mask else ""
            place = seen.source.rpartition("/")[0], seen.source.rpartition(".")[2]
            folders.setdefault(place, {})[seen.source] = shard.format + width + mask
    for layouts in folders.values():
        usual = Counter(layouts.values()).most_common(1)[0][0]
        for source, layout in layouts.items():
            if layout != usual:
                cause = f"it is {layout}, but other shards in its folder are {usual}"
                yield Finding(kind="mixed_shards", shard=source, cause=cause, remedy=repair)


def notes(shards: Shards) -> Iterator[str]:
    flat = [
        seen.source
        for unit, seen in shards
        if (shard := unit.layout.binary) and not (shard.indexed or FORMATS[shard.format].eos_first)
    ]
    if flat:
        yield f"Documents were found by their delimiter in these, which have no index: {some_of(flat, 5)}."
    # Nothing is known of the EOS in rejected rows, and only rows that were kept are encoded again.
    kept_some = any(seen.counts["reencoded"] for _, seen in shards)
    if kept_some and not any(seen.counts["closed"] or not seen.counts["tokens"] for _, seen in shards):
        yield "No row holds an EOS, so a model would not learn to stop from them."
    names = {unit.layout.binary.stream.tokenizer for unit, _ in shards if unit.layout.binary} - {None}
    if len(names) > 1:
        yield f"The metadata names several tokenizers, which nanotron refuses: {some_of(sorted(map(str, names)))}."
    large = [seen for _, seen in shards if seen.counts["reencoded"] and seen.counts["rows"] >= _FEWEST_DOCUMENTS]
    for name, (above, below, factor) in _RATIOS.items() if len(large) > 2 else ():
        values = {seen.source: seen.counts[above] / seen.counts[below] for seen in large}
        median = statistics.median(values.values())
        odd = [
            f"{key} ({value:,.1f})" for key, value in values.items() if not median / factor <= value <= median * factor
        ]
        if odd:
            yield f"In {name}, where the median is {median:,.1f}, these shards stand out: {some_of(odd, 5)}."
