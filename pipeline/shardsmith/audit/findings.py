"""Judge what was seen in each shard, and put it in words."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from shardsmith.audit import outliers
from shardsmith.audit.inspection import Occurrence, ShardStats
from shardsmith.build.ambiguities import ambiguities
from shardsmith.build.pipeline import Unit
from shardsmith.core.errors import DataError
from shardsmith.core.recipe import TokenRows
from shardsmith.core.results import Finding
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardFault
from shardsmith.steps.reencode import shows_other_tokenizer
from shardsmith.tokenizer.encoder import Encoder

# What a rule would repair or remark -> the finding's kind, and what such documents do.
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
_NOTES = {
    "eos_inside": "hold an EOS before their end, as packed and chat rows do",
    "double_inside": "hold two EOS or two BOS in a row before their end",
    "empty": "are empty",
    "leading_eos_removed": "have EOS before them, where it serves as BOS",
    "eos_appended": "lack EOS because their file puts its delimiter first; `repair` would add it",
    "different_ids": "re-encode differently, in too few ids to blame the tokenizer, or as --noncanonical allows",
}


def finding_of(shard: str | None, error: DataError, repair: str | None = None) -> Finding:
    if not isinstance(error, ShardFault):
        cause, _, remedy = str(error).rpartition(". ")
        return Finding(kind="unreadable", shard=shard, cause=cause or remedy, remedy=remedy)
    remedy = error.remedy
    if error.flags and repair:
        # The value that the user gave may be the very fault.
        repair = re.sub(r" --input-dtype \S+", "", repair) if "--input-dtype" in error.flags else repair
        remedy += f" For example: {repair} {error.flags}"
    return Finding(kind=error.kind, shard=shard, document=error.document, cause=error.cause, remedy=remedy)


@dataclass(frozen=True)
class Judge:
    shards: outliers.Shards
    encoder: Encoder
    stated: TokenRows
    repair: str
    """The command that mends them."""
    ours: bool

    def verdict(self) -> tuple[list[Finding], list[str]]:
        """The faults, and notes on what is none."""
        findings: list[Finding] = []
        tolerated: dict[str, list[tuple[str, Occurrence]]] = {}
        everything = [seen for _, seen in self.shards]
        # Tiny shards may each have too few differences to tell, and yet be enough together.
        pooled = self._differs(everything) and not any(self._differs([seen]) for seen in everything)
        for unit, seen in self.shards:
            findings += self._of_files(unit, seen)
            for name, mark in sorted(seen.marks.items(), key=lambda item: item[1].first):
                if self._is_fault(name, unit, seen, pooled):
                    findings.append(self._of_mark(name, mark, unit, seen))
                elif name in _NOTES and not (name == "eos_inside" and seen.counts["conversations"]):
                    tolerated.setdefault(name, []).append((seen.source, mark))
        notes = [
            f"{sum(mark.rows for _, mark in marks):,} document(s) {_NOTES[name]}. "
            f"The first is document {marks[0][1].first:,} of {marks[0][0]}."
            for name, marks in tolerated.items()
        ]
        if not (self.ours or self.stated.windows) and self.encoder.roles.bos is None:
            findings += outliers.odd_openings(self.shards, self.encoder, self.repair)
        findings += outliers.odd_layouts(self.shards, self.repair)
        return findings, [*notes, *self._closed_pile_ups()[:1], *outliers.notes(self.shards)]

    def _closed_pile_ups(self) -> list[str]:
        return [
            f"A pile-up at one length: {spike.rows:,} of the first {spike.sample_rows:,} rows of {seen.source} "
            f"have exactly {spike.length:,} tokens. If they were cut there, their EOS ends no document."
            for unit, seen in self.shards
            if unit.conventions and (spike := unit.conventions.spike) and not spike.is_open
        ]

    def _doubts(self, unit: Unit) -> list[ShardFault]:
        return ambiguities(unit.conventions, self.encoder, self.stated, even_slight=True)

    def _of_files(self, unit: Unit, seen: ShardStats) -> Iterator[Finding]:
        for fault in seen.error, *self._doubts(unit):
            if fault:
                yield finding_of(seen.source, fault, self.repair)
        if (shard := unit.layout.binary) is None:
            return
        if shard.stream.has_numpy_header and self.stated.header_bytes is None:
            trainer = FORMATS[shard.format].trainer
            cause = f"it starts with a NumPy header of {shard.stream.start} bytes, which {trainer} would read as ids"
            yield Finding(kind="numpy_header", shard=seen.source, cause=cause, remedy=self.repair)
        if not shard.tokens:
            cause = "it holds no tokens, and trainers that map their shards into memory crash on an empty one"
            remedy = "Remove it with its side files, and take it out of any list of shards."
            yield Finding(kind="empty_shard", shard=seen.source, cause=cause, remedy=remedy)

    def _is_fault(self, name: str, unit: Unit, seen: ShardStats, pooled: bool) -> bool:
        if name == "different_ids":
            if self.stated.noncanonical == "keep":
                return False
            # Padding and seams differ too, so those doubts come first.
            return (pooled or self._differs([seen])) and not self._doubts(unit)
        if name.endswith("_inside") and name in _NOTES:
            return False
        if self.ours:
            return True
        shard = unit.layout.binary
        starts_with_eos = "leading_eos_removed" in seen.marks and not seen.marks["leading_eos_removed"].first
        is_opened = shard and (FORMATS[shard.format].eos_first or shard.edges.opens_with_bos or starts_with_eos)
        if shard and is_opened and not shard.indexed:
            # There the next delimiter, or the end of the data, closes a document.
            return name not in ("eos_appended", "leading_eos_removed", "empty", "padding_stripped")
        return name not in ("empty", "padding_stripped") and not (
            name == "leading_eos_removed" and outliers.is_opened(seen)
        )

    def _differs(self, shards: list[ShardStats]) -> bool:
        counts = sum((seen.counts for seen in shards), Counter[str]())
        windows = 2 * counts["cut_rows"] > counts["reencoded_rows"] and not counts["closed"]
        return shows_other_tokenizer(counts, counts["different"] > 0 and self.encoder.is_lossless, windows)

    def _of_mark(self, name: str, mark: Occurrence, unit: Unit, seen: ShardStats) -> Finding:
        special, rows, remedy = self.encoder.spec.special, seen.counts["rows"], self.repair
        if name == "different_ids":
            kind, rows = "wrong_tokenizer", seen.counts["reencoded_rows"]
            cause = f"that were decoded give other ids when encoded again; {mark.detail}"
            remedy = (
                "Another tokenizer or split rule made them, or they were overwritten. If the model uses another "
                "tokenizer, verify with that; otherwise tokenize the text again with `shardsmith run`. If the ids are "
                "meant to be so, as when a model sampled them, add --noncanonical keep."
            )
        elif name in _FAULTS:
            kind, words = _FAULTS[name]
            tokens = {"bos": special.bos or special.eos, "eos": special.eos}
            cause = words.format_map({role: f"{token.text!r} = {token.id}" for role, token in tokens.items()})
            if name == "bos_added" and mark.rows >= outliers.NEARLY_ALL * rows and not self.ours:
                remedy += " (or, if the model is never to see BOS, verify with --no-bos)"
        else:
            kind, cause = name, f"are `{name}`: {mark.detail}"
            remedy = f"To drop them: {remedy}"
            if name in ("id_out_of_range", "text_mismatch") and 2 * mark.rows > rows:
                remedy = f"Check that -t is the tokenizer that made them. {remedy}"
            if name == "labels_mismatch" and 2 * mark.rows > rows:
                remedy = "Write each label as its own id, unshifted; or, to train every token, drop the column."
        if self.repair in remedy and self._doubts(unit):
            remedy += " (with the option that settles the doubt above)"
        cause = f"{mark.rows:,} of {rows:,} documents {cause}"
        return Finding(kind=kind, shard=seen.source, document=mark.first, count=mark.rows, cause=cause, remedy=remedy)
