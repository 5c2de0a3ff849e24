"""The counters that a run adds to a cluster's metrics."""

from collections import Counter
from typing import NamedTuple

from shardsmith.core.results import Counts


class Metric(NamedTuple):
    name: str
    description: str
    labels: tuple[tuple[str, str], ...] = ()


UNITS = Metric("units", "Units finished")
INPUT_BYTES = Metric("input_bytes", "Stored bytes of input read")


def metrics_of(counts: Counts) -> Counter[Metric]:
    metrics = Counter[Metric]()
    metrics[Metric("rows", "Rows read")] = counts.rows
    metrics[Metric("kept", "Documents kept")] = counts.kept
    metrics[Metric("filtered", "Rows that a filter left out")] = counts.filtered
    metrics[Metric("tokens", "Tokens in kept documents")] = counts.tokens
    for reason, count in counts.rejects.items():
        metrics[Metric("rejects", "Rows rejected", (("reason", reason),))] = count
    for repair, count in counts.repairs.items():
        metrics[Metric("repairs", "Documents repaired", (("repair", repair),))] = count
    return metrics
