"""Find shards that differ from the others. Only a difference that breaks a trainer is a fault; the rest are notes."""

import shlex
from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardsmith.audit.inspection import ShardStats
from shardsmith.build.units import Unit
from shardsmith.core.errors import some_of
from shardsmith.core.outliers import FEWEST_SHARDS, usual_range
from shardsmith.core.results import Finding
from shardsmith.formats import FORMATS
from shardsmith.tokenizer.encoder import Encoder

Shards = list[tuple[Unit, ShardStats]]
"""Each shard's first unit, with the statistics of all its units."""

NEARLY_ALL = 0.9
# The two counts whose ratio is each measure.
_RATIOS = {"bytes per token": ("reencoded_bytes", "reencoded"), "tokens per document": ("tokens", "rows")}
_FEWEST_DOCUMENTS = 20


def starts_with_bos(stats: ShardStats) -> bool:
    """Return whether a shard's documents start with a BOS, or with an EOS that serves as one."""
    leading = stats.marks["leading_eos_removed"].rows if "leading_eos_removed" in stats.marks else 0
    return stats.counts["rows"] > 1 and stats.counts["opened"] + leading >= NEARLY_ALL * stats.counts["rows"]


def find_odd_openings(shards: Shards, encoder: Encoder, repair: str) -> Iterator[Finding]:
    """If the tokenizer adds no BOS, documents may have one or not, but all shards must agree."""
    shards = [(unit, stats) for unit, stats in shards if not stats.counts["conversations"]]
    opened = [stats.source for _, stats in shards if starts_with_bos(stats)]
    plain = [stats.source for _, stats in shards if stats.counts["rows"] > 1 and not starts_with_bos(stats)]
    if not (opened and plain):
        return
    roles = encoder.roles
    text = encoder.backend.id_to_token(roles.eos if roles.opener is None else roles.opener) or ""
    odd, kind, words = opened, "extra_bos", "start"
    if len(opened) >= len(plain):
        odd, kind, words = plain, "missing_bos", "do not start"
    for source in odd:
        cause = f"its documents {words} with BOS {text!r}, unlike those of the other shards"
        yield Finding(kind=kind, shard=source, document=0, cause=cause, remedy=f"{repair} --bos {shlex.quote(text)}")


def find_odd_layouts(shards: Shards, repair: str) -> Iterator[Finding]:
    """Find the folders whose shards differ in format or width, since most trainers take one of each for all."""
    folders: dict[tuple[str, str], dict[str, str]] = {}
    for unit, stats in shards:
        if (shard := unit.layout.binary) and shard.tokens:
            width = "" if FORMATS[shard.format].mixes_widths else f" with {8 * np.dtype(shard.dtype).itemsize}-bit ids"
            mask = " and a loss mask" if unit.layout.has_mask else ""
            place = stats.source.rpartition("/")[0], stats.source.rpartition(".")[2]
            folders.setdefault(place, {})[stats.source] = shard.format + width + mask
    for layouts in folders.values():
        usual = Counter(layouts.values()).most_common(1)[0][0]
        for source, layout in layouts.items():
            if layout != usual:
                cause = f"it is {layout}, but other shards in its folder are {usual}"
                yield Finding(kind="mixed_shards", shard=source, cause=cause, remedy=repair)


def describe_oddities(shards: Shards) -> Iterator[str]:
    for unit, stats in shards:
        if unit.conventions and (spike := unit.conventions.spike) and not spike.is_open:
            yield (
                f"A pile-up at one length: {spike.rows:,} of the first {spike.sample_rows:,} rows of {stats.source} "
                f"have exactly {spike.length:,} tokens. If they were cut there, their EOS ends no document."
            )
            break
    flat = [
        stats.source
        for unit, stats in shards
        if (shard := unit.layout.binary) and not (shard.indexed or FORMATS[shard.format].eos_first)
    ]
    if flat:
        yield f"Documents were found by their delimiter in these, which have no index: {some_of(flat, 5)}."
    # Nothing is known of the EOS in rejected rows, and only rows that were kept are encoded again.
    kept_some = any(stats.counts["reencoded"] for _, stats in shards)
    if kept_some and not any(stats.counts["closed"] or not stats.counts["tokens"] for _, stats in shards):
        yield "No row holds an EOS, so a model would not learn to stop from them."
    names = {unit.layout.binary.stream.tokenizer for unit, _ in shards if unit.layout.binary} - {None}
    if len(names) > 1:
        yield f"The metadata names several tokenizers, which nanotron refuses: {some_of(sorted(map(str, names)))}."
    large = [stats for _, stats in shards if stats.counts["reencoded"] and stats.counts["rows"] >= _FEWEST_DOCUMENTS]
    if len(large) < FEWEST_SHARDS:
        return
    for name, (above, below) in _RATIOS.items():
        values = {stats.source: stats.counts[above] / stats.counts[below] for stats in large}
        low, median, high = usual_range(name, values.values())
        if odd := [f"{source} ({value:,.1f})" for source, value in values.items() if not low <= value <= high]:
            yield f"In {name}, where the median is {median:,.1f}, these shards stand out: {some_of(odd, 5)}."
