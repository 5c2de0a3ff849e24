"""What `repair` does beyond the rules of `verify`: it writes no ids that are not the tokenizer's own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pyarrow.compute as pc

from shardsmith.build.pipeline import Unit
from shardsmith.build.token_steps import TokenFlow
from shardsmith.core.batch import ENDS, STARTS, Batch, Flags
from shardsmith.core.ledger import Ledger
from shardsmith.formats.base import ShardFault
from shardsmith.sources.discovery import InputFile
from shardsmith.steps import reencode
from shardsmith.tokenizer.encoder import Encoder

# Encoding every id again takes three times as long as the rest of a repair. These sizes bound that cost.
_SMALL_JOB_BYTES = 16 << 20
_SMALL_FILE_BYTES = 256 << 10
_FEWEST_LOSSY_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class RepairFlow(TokenFlow):
    is_small_job: bool = False
    trusts_our_shards: ClassVar[bool] = False

    def sized_for(self, files: Sequence[InputFile]) -> Self:
        return replace(self, is_small_job=sum(file.stat.size for file in files) <= _SMALL_JOB_BYTES)

    def apply(self, rows: Batch, unit: Unit, ledger: Ledger) -> Batch:
        return check_canonical(super().apply(rows, unit, ledger), self, unit, ledger, self.is_small_job)


def check_canonical(batch: Batch, flow: TokenFlow, unit: Unit, ledger: Ledger, whole: bool = False) -> Batch:
    """Fail the file if its ids do not come back when they are decoded and encoded again.

    In a large file, short windows are tried first, and the whole batch only if one of them differs.
    """
    encoder, choice = flow.encoder, flow.stated.noncanonical
    if choice == "keep" or not len(batch.ids):
        return batch
    if choice == "drop":
        details = {row: detail for row, _, detail in reencode.find_differences(batch, encoder)}
        return ledger.drop(batch, "wrong_tokenizer", details)
    if not (whole or unit.file.stat.size <= _SMALL_FILE_BYTES or reencode.windows_differ(batch, encoder)):
        return batch
    different = reencode.find_differences(batch, encoder)
    # A tokenizer that drops or changes text differs from itself now and then, and a batch may hold only a few rows.
    is_whole_file = unit.file.stat.size <= _SMALL_FILE_BYTES or (unit.conventions and unit.conventions.is_complete)
    if not (is_whole_file or len(different) >= _FEWEST_LOSSY_ROWS or encoder.is_lossless):
        different = [each for each in different if reencode.is_garbled(each.tokens, int(batch.lengths[each.row]))]
    # A batch may hold several tiny files, and each is judged by itself.
    sources = batch.rows["source"]
    for source in dict.fromkeys(sources[each.row].as_py() for each in different):
        own = np.array(pc.equal(sources, source))
        _refuse_if_many(batch, own, [each for each in different if own[each.row]], encoder)
    return batch


def _refuse_if_many(batch: Batch, own: Flags, different: list[reencode.Difference], encoder: Encoder) -> None:
    rows = int(own.sum())
    counts = Counter(reencoded=int(batch.lengths[own].sum()), reencoded_rows=rows, different_rows=len(different))
    for row, tokens, _ in different:
        counts.update(different=tokens, garbled_rows=reencode.is_garbled(tokens, int(batch.lengths[row])))
    is_closed = batch.flags(ENDS)[own].any() or encoder.roles.eos in batch.ids
    windows = 2 * np.count_nonzero(~batch.flags(STARTS)[own]) > rows and not is_closed
    if reencode.shows_other_tokenizer(counts, encoder.is_lossless, bool(windows)):
        worst = max(different, key=lambda each: each.tokens)
        row = batch.rows["row"][worst.row].as_py()
        raise ShardFault(
            "wrong_tokenizer",
            f"{len(different):,} of {rows:,} documents in a stretch give other ids when they are decoded and encoded "
            f"again, so they are another tokenizer's, or no ids at all. In document {row:,}, {worst.detail}",
            "Name the tokenizer that made them with -t, or with --from-tokenizer to convert them. Otherwise add "
            "--noncanonical drop to reject such rows, or --noncanonical keep if they are meant to be so.",
            row,
        )
