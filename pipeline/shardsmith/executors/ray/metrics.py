"""Counters in Ray's metrics. The driver adds to them as outcomes arrive, so a unit that is retried counts once."""

from collections.abc import Iterable

from shardsmith.core.results import Counts, total

_COUNTERS = {
    "units": "Units finished",
    "input_bytes": "Stored bytes of input read",
    "rows": "Rows read",
    "kept": "Documents kept",
    "tokens": "Tokens in kept documents",
}


def counts_of(outcomes: Iterable[object]) -> Counts:
    found = (getattr(outcome, "counts", None) for outcome in outcomes)
    return total(counts for counts in found if isinstance(counts, Counts))


class Metrics:
    def __init__(self) -> None:
        from ray.util.metrics import Counter

        self._plain = {name: Counter(f"shardsmith_{name}", about) for name, about in _COUNTERS.items()}
        self._rejects = Counter("shardsmith_rejects", "Rows rejected", ("reason",))
        self._repairs = Counter("shardsmith_repairs", "Documents repaired", ("repair",))

    def add(self, units: int, input_bytes: int, counts: Counts) -> None:
        values = units, input_bytes, counts.rows, counts.kept, counts.tokens
        for counter, value in zip(self._plain.values(), values, strict=True):
            # Ray refuses to add 0.
            if value:
                counter.inc(value)
        for reason, count in counts.rejects.items():
            self._rejects.inc(count, {"reason": reason})
        for repair, count in counts.repairs.items():
            self._repairs.inc(count, {"repair": repair})
