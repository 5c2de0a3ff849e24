"""Units that a worker takes together."""

from shardsmith.executors.task import AnyUnit

# Ray spends about 15 ms on a task, and the rules half a millisecond on a batch, so tiny files travel together.
_BUNDLE_BYTES = 2 << 20
_BUNDLE_UNITS = 64
# So do large ones when they are very many, or that time would limit how many workers are kept busy.
_MOST_BUNDLES = 10_000
_BUNDLES_PER_WORKER = 8


def bundle(units: list[AnyUnit], workers: int) -> list[list[AnyUnit]]:
    most = min(max(len(units) // (4 * workers), 1), _BUNDLE_UNITS)
    count = max(_MOST_BUNDLES, _BUNDLES_PER_WORKER * workers)
    most, enough = max(most, len(units) // count), max(_BUNDLE_BYTES, sum(unit.part.size for unit in units) // count)
    bundles: list[list[AnyUnit]] = [[]]
    size = 0
    for unit in units:
        if size >= enough or len(bundles[-1]) >= most:
            bundles.append([])
            size = 0
        bundles[-1].append(unit)
        size += unit.part.size
    return bundles
