"""Judge what was seen in each shard, alone and beside the others, and put it in words."""

import shlex
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardsmith.commands.doubts import doubts
from shardsmith.errors import DataError, some_of
from shardsmith.execution.flow import Unit
from shardsmith.execution.inspection import Mark, Seen
from shardsmith.formats.base import ShardFault
from shardsmith.options import Settings
from shardsmith.result import Finding
from shardsmith.rules.reencode import shows_other_tokenizer
from shardsmith.tokenizer.encoder import Encoder

# What a rule would repair or remark -> the finding's kind, and what such documents do.
_FAULTS = {
    "eos_appended": ("missing_eos", "do not end in EOS {eos}"),
    "bos_added": ("missing_bos", "do not start with BOS {bos}, which the tokenizer adds to every prompt"),
    "double_eos_collapsed": ("double_eos", "end in more than one EOS, with no mask to hide the others"),
    "double_bos_collapsed": ("double_bos", "start with more than one BOS"),
    "leading_eos_removed": ("leading_eos", "start with EOS {eos}"),
    "eos_unmasked": ("eos_masked", "have a real EOS that is masked like padding, so it is never learned"),
    "padding_unmasked": ("padding_unmasked", "are padded, with no mask to hide the padding"),
    "padding_trained": ("padding_trained", "have labels on their padding"),
    "wrong_pad_token": ("wrong_pad_token", "are padded with an id that is no special token"),
    "padding_stripped": ("wrong_padding", "are not padded as the recipe says"),
    "wrong_length": ("wrong_length", "do not have the length that the recipe says"),
}
_NOTES = {
    "eos_inside": "hold an EOS before their end, as packed and chat rows do",
    "empty": "are empty",
    "leading_eos_removed": "have EOS before them, where it serves as BOS",
    "eos_appended": "lack EOS because their file puts its delimiter first; `repair` would add it",
    "different_ids": "re-encode a little differently, too little to blame on the tokenizer",
}
_SHORTEST_PILE = 8
_NEARLY_ALL = 0.9
# How far from the median a shard must be to stand out, and the documents needed to say so.
_OUTLIER = {"bytes per token": 2, "tokens per document": 20}
_FEWEST_DOCUMENTS = 20


def finding_of(shard: str | None, error: DataError, repair: str | None = None) -> Finding:
    if not isinstance(error, ShardFault):
        cause, _, remedy = str(error).rpartition(". ")
        return Finding(kind="unreadable", shard=shard, cause=cause or remedy, remedy=remedy)
    remedy = f"{error.remedy} For example: {repair} {error.flags}" if error.flags and repair else error.remedy
    return Finding(kind=error.kind, shard=shard, document=error.document, cause=error.cause, remedy=remedy)


@dataclass(frozen=True)
class Judge:
    shards: list[tuple[Unit, Seen]]
    """Each shard's first unit, and what was seen in all of its units."""
    encoder: Encoder
    settings: Settings
    repair: str
    """The command that mends them."""
    ours: bool

    def verdict(self) -> tuple[list[Finding], list[str]]:
        """The faults, and notes on what is none."""
        findings: list[Finding] = []
        tolerated: dict[str, list[tuple[str, Mark]]] = {}
        opened = {seen.source for _, seen in self.shards if self._is_opened(seen)}
        everything = [seen for _, seen in self.shards]
        # Tiny shards may each have too few differences to tell, and yet be enough together.
        pooled = self._differs(everything) and not any(self._differs([seen]) for seen in everything)
        for unit, seen in self.shards:
            findings += self._of_files(unit, seen)
            for name, mark in sorted(seen.marks.items(), key=lambda item: item[1].first):
                if self._is_fault(name, unit, seen, seen.source in opened, pooled):
                    findings.append(self._of_mark(name, mark, unit, seen))
                elif name in _NOTES:
                    tolerated.setdefault(name, []).append((seen.source, mark))
        notes = [
            f"{sum(mark.rows for _, mark in marks):,} document(s) {_NOTES[name]}. "
            f"The first is document {marks[0][1].first:,} of {marks[0][0]}."
            for name, marks in tolerated.items()
        ]
        return [*findings, *self._odd_openings(opened), *self._odd_layouts()], [*notes, *self._notes()]

    def _of_files(self, unit: Unit, seen: Seen) -> Iterator[Finding]:
        for fault in seen.error, *doubts(unit.habits, self.encoder, self.settings, _SHORTEST_PILE):
            if fault:
                yield finding_of(seen.source, fault, self.repair)
        if unit.layout.kind == "olmo" and unit.layout.binary and (header := unit.layout.binary.stream.start):
            cause = f"it starts with a NumPy header of {header} bytes, which OLMo would train on as ids"
            yield Finding(kind="numpy_header", shard=seen.source, cause=cause, remedy=self.repair)

    def _is_fault(self, name: str, unit: Unit, seen: Seen, opened: bool, pooled: bool) -> bool:
        if name == "different_ids":
            return pooled or self._differs([seen])
        if name == "eos_inside" or self.ours:
            return name != "eos_inside"
        shard = unit.layout.binary
        starts_with_eos = "leading_eos_removed" in seen.marks and not seen.marks["leading_eos_removed"].first
        if shard and not shard.indexed and (shard.format == "llmc" or starts_with_eos):
            # There the next delimiter, or the end of the data, closes a document.
            return name not in ("eos_appended", "leading_eos_removed", "empty")
        return name not in ("empty", "padding_stripped") and not (name == "leading_eos_removed" and opened)

    def _differs(self, shards: list[Seen]) -> bool:
        counts = sum((seen.counts for seen in shards), Counter[str]())
        rows = sum(seen.marks["different_ids"].rows for seen in shards if "different_ids" in seen.marks)
        sizes = counts["different"], rows, counts["reencoded_rows"], counts["garbled_rows"]
        return shows_other_tokenizer(*sizes, self.encoder)

    def _of_mark(self, name: str, mark: Mark, unit: Unit, seen: Seen) -> Finding:
        special, rows, remedy = self.encoder.spec.special, seen.counts["rows"], self.repair
        if name == "different_ids":
            kind, rows = "wrong_tokenizer", seen.counts["reencoded_rows"]
            cause = f"that were decoded give other ids when encoded again; {mark.detail}"
            remedy = (
                "Another tokenizer or split rule made them. Verify with that one, if the model uses it; "
                "otherwise tokenize the text again with `shardsmith run`."
            )
        elif name in _FAULTS:
            kind, words = _FAULTS[name]
            tokens = {"bos": special.bos or special.eos, "eos": special.eos}
            cause = words.format_map({role: f"{token.text!r} = {token.id}" for role, token in tokens.items()})
            if name == "bos_added" and mark.rows >= _NEARLY_ALL * rows and not self.ours:
                remedy += " (or, if the model is never to see BOS, verify with --no-bos)"
            if name == "eos_appended" and doubts(unit.habits, self.encoder, self.settings, _SHORTEST_PILE):
                remedy += " (with the option that settles the doubt above)"
        else:
            kind, cause = name, f"are `{name}`: {mark.detail}"
            remedy = f"To drop them: {remedy}"
            if name in ("id_out_of_range", "text_mismatch") and 2 * mark.rows > rows:
                remedy = f"Check that -t is the tokenizer that made them. {remedy}"
        cause = f"{mark.rows:,} of {rows:,} documents {cause}"
        return Finding(kind=kind, shard=seen.source, document=mark.first, count=mark.rows, cause=cause, remedy=remedy)

    def _is_opened(self, seen: Seen) -> bool:
        leading = seen.marks["leading_eos_removed"].rows if "leading_eos_removed" in seen.marks else 0
        return seen.counts["rows"] > 1 and seen.counts["opened"] + leading >= _NEARLY_ALL * seen.counts["rows"]

    def _odd_openings(self, opened: set[str]) -> Iterator[Finding]:
        """Where the tokenizer adds no BOS, documents may have one or not, but all alike."""
        roles = self.encoder.roles
        plain = {seen.source for _, seen in self.shards if seen.counts["rows"] > 1} - opened
        if roles.bos is not None or self.ours or self.settings["windows"] or not (opened and plain):
            return
        text = self.encoder.backend.id_to_token(roles.eos if roles.opener is None else roles.opener) or ""
        odd, words = (plain, "do not start") if len(opened) >= len(plain) else (opened, "start")
        for source in sorted(odd):
            cause = f"its documents {words} with BOS {text!r}, unlike those of the other shards"
            remedy = f"{self.repair} --bos {shlex.quote(text)}"
            yield Finding(
                kind="missing_bos" if odd is plain else "extra_bos",
                shard=source,
                document=0,
                cause=cause,
                remedy=remedy,
            )

    def _odd_layouts(self) -> Iterator[Finding]:
        """A trainer is told one format and one width for a whole folder. Only Megatron reads each file's own."""
        folders: dict[str, dict[str, str]] = {}
        for unit, seen in self.shards:
            if (shard := unit.layout.binary) and shard.tokens:
                width = "" if shard.format == "megatron" else f" with {8 * np.dtype(shard.dtype).itemsize}-bit ids"
                mask = " and a loss mask" if unit.layout.has_mask else ""
                folder = seen.source.rpartition("/")[0] + seen.source.rpartition(".")[2]
                folders.setdefault(folder, {})[seen.source] = shard.format + width + mask
        for layouts in folders.values():
            usual = Counter(layouts.values()).most_common(1)[0][0]
            for source, layout in layouts.items():
                if layout != usual:
                    cause = f"it is {layout}, but other shards in its folder are {usual}"
                    yield Finding(kind="mixed_shards", shard=source, cause=cause, remedy=self.repair)

    def _notes(self) -> Iterator[str]:
        piles = [(unit.file.source, pile) for unit, _ in self.shards if (pile := unit.habits.pile_up)]
        for source, pile in piles[:1]:
            if pile.length >= _SHORTEST_PILE and 2 * pile.unclosed <= pile.rows:
                yield (
                    f"A pile-up at one length: {pile.rows:,} of the first {pile.of:,} rows of {source} have exactly "
                    f"{pile.length:,} tokens. If they were cut there, their EOS ends no document."
                )
        names = {unit.layout.binary.stream.tokenizer for unit, _ in self.shards if unit.layout.binary} - {None}
        if len(names) > 1:
            yield f"The metadata names several tokenizers, which nanotron refuses: {some_of(sorted(map(str, names)))}."
        large = [
            seen
            for _, seen in self.shards
            if seen.counts["reencoded_rows"] and seen.counts["rows"] >= _FEWEST_DOCUMENTS
        ]
        ratios = {"bytes per token": ("reencoded_bytes", "reencoded"), "tokens per document": ("tokens", "rows")}
        for name, (above, below) in ratios.items() if len(large) > 2 else ():
            values = {seen.source: seen.counts[above] / seen.counts[below] for seen in large}
            median, factor = statistics.median(values.values()), _OUTLIER[name]
            odd = [
                f"{source} ({value:,.1f})"
                for source, value in values.items()
                if not median / factor <= value <= median * factor
            ]
            if odd:
                yield f"In {name}, where the median is {median:,.1f}, these shards stand out: {some_of(odd, 5)}."
