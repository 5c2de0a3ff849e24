"""Write the notes that open a report: which files differ from the manifest, and what else is worth a look."""

from shardsmith.core.errors import some_of, tally
from shardsmith.dataset.schema import Manifest
from shardsmith.viewing.escaping import counted, percent
from shardsmith.viewing.figures import Spread

# The default of --max-reject-share.
_LOST_SHARE = 0.05


def notes(manifest: Manifest, spread: Spread, broken: list[str], strays: list[str]) -> list[str]:
    counts, found = manifest.counts, []
    if broken:
        found.append(
            f"Missing, or of another size than the manifest lists: {counted(len(broken), 'file')} "
            f"({some_of(broken, 2)}). Run the command that made the output again."
        )
    if strays:
        found.append(
            f"Not in the manifest, but read by a trainer that globs: {counted(len(strays), 'file')} "
            f"({some_of(strays, 2)}). A later run may be under way, or have failed."
        )
    if faulty := {name: count for name, count in counts.rejects.items() if name != "empty"}:
        number = sum(faulty.values())
        found.append(
            f"Rejected, and not for being empty: {counted(number, 'row')}, {percent(number, counts.rows)} "
            f"({tally(faulty)})."
        )
    lossy = [each for each in manifest.inputs if each.kept < (1 - _LOST_SHARE) * each.rows or not each.rows]
    if lossy and len(manifest.inputs) > 1 and not manifest.origins:
        lossy.sort(key=lambda each: each.kept / max(each.rows, 1))
        names = [f"{each.source} kept {each.kept:,} of {each.rows:,}" for each in lossy]
        found.append(
            f"Lost over {_LOST_SHARE:.0%} of their rows, or have none: {counted(len(lossy), 'source')} "
            f"({some_of(names, 2)})."
        )
    if spread.outliers:
        worst = spread.outliers[0]
        found.append(
            f"Unusual in {spread.measure}: {counted(len(spread.outliers), 'shard')}. The furthest is shard "
            f"{worst.place}, from {worst.source}, with {worst.value:,.2f} where the median is {spread.median:,.2f}."
        )
    if manifest.has_much_padding:
        pads = manifest.padding
        found.append(f"Padding, on which a trainer spends time: {percent(pads, pads + counts.tokens)} of the ids.")
    if counts.unknown_tokens:
        found.append(
            f"Text lost to the unknown token: {counted(counts.unknown_tokens, 'token')}, "
            f"{percent(counts.unknown_tokens, counts.tokens)}."
        )
    return found
