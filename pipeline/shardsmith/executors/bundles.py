"""Group units into bundles, each of which a worker takes as a whole."""

from shardsmith.executors.task import AnyUnit

# Ray spends about 15 ms on each call of an actor, and a tiny unit takes far less, so tiny units travel together.
_BUNDLE_BYTES = 2 << 20
_BUNDLE_UNITS = 64
# Large units travel together too when there are very many, or Ray's overhead would leave workers idle.
_MOST_BUNDLES = 10_000
_BUNDLES_PER_WORKER = 8


def bundle(units: list[AnyUnit], workers: int) -> list[list[AnyUnit]]:
    most_bundles = max(_MOST_BUNDLES, _BUNDLES_PER_WORKER * workers)
    most_units = max(min(len(units) // (4 * workers), _BUNDLE_UNITS), len(units) // most_bundles, 1)
    enough_bytes = max(_BUNDLE_BYTES, sum(unit.size for unit in units) // most_bundles)
    bundles: list[list[AnyUnit]] = [[]]
    size = 0
    for unit in units:
        if size >= enough_bytes or len(bundles[-1]) >= most_units:
            bundles.append([])
            size = 0
        bundles[-1].append(unit)
        size += unit.size
    return bundles
