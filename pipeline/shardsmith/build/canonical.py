"""The step that `repair` adds to those of `verify`, so that it writes no ids that are not the tokenizer's own."""

from collections import Counter

import numpy as np

from shardsmith.build.token_source import TokenSource
from shardsmith.build.units import Unit
from shardsmith.core.batch import Batch
from shardsmith.core.columns import ENDS, STARTS
from shardsmith.core.ledger import Ledger
from shardsmith.formats.base import ShardFault
from shardsmith.steps import reencode
from shardsmith.tokenizer.encoder import Encoder

# Encoding every id again takes three times as long as the rest of a repair. These sizes bound that cost.
SMALL_JOB_BYTES = 16 << 20
_SMALL_FILE_BYTES = 256 << 10
_FEWEST_LOSSY_ROWS = 8


def check_canonical(batch: Batch, source: TokenSource, unit: Unit, ledger: Ledger, whole: bool = False) -> Batch:
    """Fail the file if its ids do not come back when they are decoded and encoded again.

    In a large file, short windows are tried first, and the whole batch only if one of them differs.
    """
    encoder, choice = source.encoder, source.stated.noncanonical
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
    _refuse_if_many(batch, different, encoder)
    return batch


def _refuse_if_many(batch: Batch, different: list[reencode.Difference], encoder: Encoder) -> None:
    rows = len(batch)
    counts = Counter(reencoded=len(batch.ids), reencoded_rows=rows, different_rows=len(different))
    for row, tokens, _ in different:
        counts.update(different=tokens, garbled_rows=reencode.is_garbled(tokens, int(batch.lengths[row])))
    is_closed = batch.flags(ENDS).any() or encoder.roles.eos in batch.ids
    windows = 2 * np.count_nonzero(~batch.flags(STARTS)) > rows and not is_closed
    if different and reencode.shows_other_tokenizer(counts, encoder.is_lossless, bool(windows)):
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
