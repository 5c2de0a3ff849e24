"""Turn the statistics of each shard into the findings and notes that `verify` reports."""

import re
from collections import Counter
from collections.abc import Iterator

from shardsmith.audit import outliers
from shardsmith.audit.inspection import Occurrence, ShardStats
from shardsmith.build.ambiguities import ambiguities
from shardsmith.build.units import Unit
from shardsmith.core.errors import DataError
from shardsmith.core.recipe import TokenRows
from shardsmith.core.results import Finding
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardFault
from shardsmith.steps.reencode import shows_other_tokenizer
from shardsmith.tokenizer.encoder import Encoder

# For each repair or remark of a step: the kind of its finding, and what is wrong with the documents.
_FAULTS = {
    "eos_appended": ("missing_eos", "do not end in EOS {eos}"),
    "bos_added": ("missing_bos", "do not start with BOS {bos}, which the tokenizer adds to every prompt"),
    "double_eos_collapsed": ("double_eos", "end in more than one EOS, with no mask to hide the others"),
    "double_bos_collapsed": ("double_bos", "start with more than one BOS"),
    "leading_eos_removed": ("leading_eos", "start with EOS {eos}"),
    "eos_unmasked": ("eos_masked", "have a real EOS or end of turn that is masked, so the model never learns to stop"),
    "literal_stop_replaced": (
        "literal_stop",
        "end an answer in another model's stop token, such as `</s>`, which this tokenizer takes for plain text",
    ),
    "padding_unmasked": ("padding_unmasked", "are padded, with no mask to hide the padding"),
    "only_padding": ("padding_unmasked", "are nothing but padding or filler, with no mask to hide it"),
    "padding_trained": ("padding_trained", "have labels on their padding"),
    "wrong_pad_token": ("wrong_pad_token", "are padded with an id that is no special token"),
    "padding_stripped": ("wrong_padding", "are not padded as the recipe says"),
    "wrong_length": ("wrong_length", "do not have the length that the recipe says"),
}
# What `verify` says about a repair or remark that is no fault.
_NOTES = {
    "eos_inside": "hold an EOS before their end, as packed and chat rows do",
    "double_inside": "hold two EOS or two BOS in a row before their end",
    "empty": "are empty",
    "leading_eos_removed": "have EOS before them, where it serves as BOS",
    "eos_appended": "lack EOS because their file puts its delimiter first; `repair` would add it",
    "different_ids": "re-encode differently, in too few ids to blame the tokenizer, or as --noncanonical allows",
}


def finding_of(shard: str | None, error: DataError, repair: str | None = None) -> Finding:
    """Turn an error into a finding. If some options let the `repair` command read the shard, the remedy shows it."""
    remedy = error.remedy or "Correct this, then verify again."
    if not isinstance(error, ShardFault):
        return Finding(kind="unreadable", shard=shard, cause=error.cause.removesuffix("."), remedy=remedy)
    if error.flags and repair:
        # The width that the user gave may be the very fault.
        repair = re.sub(r" --input-dtype \S+", "", repair) if "--input-dtype" in error.flags else repair
        remedy += f" For example: {repair} {error.flags}"
    return Finding(kind=error.kind, shard=shard, document=error.document, cause=error.cause, remedy=remedy)


def build_findings(
    shards: outliers.Shards, encoder: Encoder, stated: TokenRows, repair: str, ours: bool
) -> tuple[list[Finding], list[str]]:
    """Return the faults of these shards, and notes on what is unusual but no fault.

    `stated` is what the user said about the shards, and `repair` is the command that mends them.
    """
    findings: list[Finding] = []
    tolerated: dict[str, list[tuple[str, Occurrence]]] = {}
    differs = [_shows_other_tokenizer([stats], encoder) for _, stats in shards]
    # Tiny shards may each have too few differences to tell, and yet have enough together.
    if not any(differs) and _shows_other_tokenizer([stats for _, stats in shards], encoder):
        differs = [True] * len(shards)
    for (unit, stats), is_different in zip(shards, differs, strict=True):
        doubts = ambiguities(unit.conventions, encoder, stated, even_slight=True)
        findings += [finding_of(stats.source, fault, repair) for fault in (stats.error, *doubts) if fault]
        findings += _file_findings(unit, stated, repair)
        command = f"{repair} (with the option that settles the doubt above)" if doubts else repair
        for name, mark in sorted(stats.marks.items(), key=lambda item: item[1].first):
            # Padding and the seams of windows also give other ids, so such doubts must be settled first.
            if name == "different_ids" and is_different and not doubts and stated.noncanonical != "keep":
                findings.append(_tokenizer_finding(mark, stats))
            elif _is_fault(name, unit, stats, ours):
                findings.append(_document_finding(name, stats, encoder, command, ours))
            elif name in _NOTES and not (name == "eos_inside" and stats.counts["conversations"]):
                tolerated.setdefault(name, []).append((stats.source, mark))
    notes = [
        f"{sum(mark.rows for _, mark in marks):,} document(s) {_NOTES[name]}. "
        f"The first is document {marks[0][1].first:,} of {marks[0][0]}."
        for name, marks in tolerated.items()
    ]
    if not (ours or stated.windows) and encoder.roles.bos is None:
        findings += outliers.find_odd_openings(shards, encoder, repair)
    findings += outliers.find_odd_layouts(shards, repair)
    return findings, [*notes, *outliers.describe_oddities(shards)]


def _file_findings(unit: Unit, stated: TokenRows, repair: str) -> Iterator[Finding]:
    if (shard := unit.layout.binary) is None:
        return
    if shard.stream.has_numpy_header and stated.header_bytes is None:
        trainer = FORMATS[shard.format].trainer
        cause = f"it starts with a NumPy header of {shard.stream.start} bytes, which {trainer} would read as ids"
        yield Finding(kind="numpy_header", shard=unit.file.source, cause=cause, remedy=repair)
    if not shard.tokens:
        cause = "it holds no tokens, and trainers that map their shards into memory crash on an empty one"
        remedy = "Remove it with its side files, and take it out of any list of shards."
        yield Finding(kind="empty_shard", shard=unit.file.source, cause=cause, remedy=remedy)


def _is_fault(name: str, unit: Unit, stats: ShardStats, ours: bool) -> bool:
    """Return whether a repair, a remark or a reject reason is a fault in this shard."""
    if name in ("different_ids", "eos_inside", "double_inside"):
        return False
    if ours:
        return True
    if name in ("empty", "padding_stripped"):
        return False
    shard, leading = unit.layout.binary, stats.marks.get("leading_eos_removed")
    starts_with_eos = leading is not None and leading.first == 0
    if (
        shard
        and not shard.indexed
        and (FORMATS[shard.format].eos_first or shard.edges.opens_with_bos or starts_with_eos)
    ):
        # The delimiter opens each document, so the next delimiter or the end of the file closes it.
        return name not in ("eos_appended", "leading_eos_removed")
    return not (name == "leading_eos_removed" and outliers.starts_with_bos(stats))


def _shows_other_tokenizer(shards: list[ShardStats], encoder: Encoder) -> bool:
    counts = sum((stats.counts for stats in shards), Counter[str]())
    windows = 2 * counts["cut_rows"] > counts["reencoded_rows"] and not counts["closed"]
    return shows_other_tokenizer(counts, counts["different"] > 0 and encoder.is_lossless, windows)


def _tokenizer_finding(mark: Occurrence, stats: ShardStats) -> Finding:
    cause = f"that were decoded give other ids when encoded again; {mark.detail}"
    remedy = (
        "Another tokenizer or split rule made them, or they were overwritten. If the model uses another "
        "tokenizer, verify with that; otherwise tokenize the text again with `shardsmith run`. If the ids are "
        "meant to be so, as when a model sampled them, add --noncanonical keep."
    )
    return _counted_finding("wrong_tokenizer", stats.source, mark, stats.counts["reencoded_rows"], cause, remedy)


def _document_finding(name: str, stats: ShardStats, encoder: Encoder, remedy: str, ours: bool) -> Finding:
    mark, rows, special = stats.marks[name], stats.counts["rows"], encoder.spec.special
    if name in _FAULTS:
        kind, words = _FAULTS[name]
        tokens = {"bos": special.bos or special.eos, "eos": special.eos}
        cause = words.format_map({role: f"{token.text!r} = {token.id}" for role, token in tokens.items()})
        if name == "bos_added" and mark.rows >= outliers.NEARLY_ALL * rows and not ours:
            remedy += " (or, if the model is never to see BOS, verify with --no-bos)"
        return _counted_finding(kind, stats.source, mark, rows, cause, remedy)
    remedy = f"To drop them: {remedy}"
    if name in ("id_out_of_range", "text_mismatch") and 2 * mark.rows > rows:
        remedy = f"Check that -t is the tokenizer that made them. {remedy}"
    if name == "labels_mismatch" and 2 * mark.rows > rows:
        remedy = "Write each label as its own id, unshifted; or, to train every token, drop the column."
    return _counted_finding(name, stats.source, mark, rows, f"are `{name}`: {mark.detail}", remedy)


def _counted_finding(kind: str, shard: str, mark: Occurrence, rows: int, cause: str, remedy: str) -> Finding:
    cause = f"{mark.rows:,} of {rows:,} documents {cause}"
    return Finding(kind=kind, shard=shard, document=mark.first, count=mark.rows, cause=cause, remedy=remedy)
