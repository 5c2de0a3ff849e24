"""The rule by which `verify` and `report` say that a shard stands out from the others."""

import math
import statistics
from collections.abc import Iterable

# For each measure, how many times larger or smaller than the median a shard may be. Books and posts differ in length.
FACTORS = {"bytes per token": 2, "tokens per document": 20}
FEWEST_SHARDS = 3


def usual_range(measure: str, values: Iterable[float], margin: float | None = None) -> tuple[float, float, float]:
    """Return the lowest usual value, the median and the highest usual value.

    With a `margin`, the range also ends that many times beyond the middle 90% of the values. That finds a few odd
    shards among many that are much alike, and spares a corpus that mixes kinds of text.
    """
    ordered = sorted(values)
    median, edge, factor = statistics.median(ordered), math.ceil(len(ordered) / 20), FACTORS[measure]
    margin = margin or factor
    return max(median / factor, ordered[edge] / margin), median, min(median * factor, ordered[-1 - edge] * margin)
