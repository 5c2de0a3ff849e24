"""`show DROPS`: choose entries of a drop list, and put each beside what it matched."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.config.commands import ShowConfig
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.dataset.drop_list import DropList, find_file, is_parquet
from shardsmith.dataset.reader import DatasetReader, is_output
from shardsmith.dataset.shard_reader import Query, matching_rows
from shardsmith.storage import Location
from shardsmith.viewing.choosing import build_query, resolve_sources
from shardsmith.viewing.drop_passages import ListedDocuments
from shardsmith.viewing.drop_views import DropReason
from shardsmith.viewing.views import Showing

_NOT_FOR_DROP_LISTS = ("rejects", "shard", "offset", "step", "global_batch")


def show_drop_list(config: ShowConfig) -> Showing | None:
    """Return None if no path is a drop list. The other paths say where the list's outputs are now."""
    places = Location.of_all(config.inputs, config.input_storage_options)
    found = list(map(_open, places))
    if not (lists := [each for each in found if each is not None]):
        return None
    if len(lists) > 1:
        raise ConfigError(f"{len(lists):,} drop lists are named, but only one can be shown at a time. Give one.")
    for name in _NOT_FOR_DROP_LISTS:
        if (value := getattr(config, name, None)) is not None and value is not False:
            flag = "--" + name.replace("_", "-")
            raise ConfigError(f"{flag} does not apply to a drop list. Choose entries by --reason, --source or --id.")
    drops, moved = lists[0], [DatasetReader(place) for place, each in zip(places, found, strict=True) if each is None]
    documents = ListedDocuments(drops, moved, config.input_storage_options)
    counts, examples = _choose(drops, config)
    reasons = [
        DropReason(name, count, [documents.build_drop(entry, config.max_tokens) for entry in examples[name]])
        for name, count in counts.most_common()
    ]
    notes = [_describe(drops), *documents.notes]
    return Showing(path=str(drops.file.location), color=config.color, drops=reasons, notes=notes)


def _open(place: Location) -> DropList | None:
    file = None if is_output(place) else find_file(place)
    if file is None or not is_parquet(file):
        return None
    drops = DropList(file)
    return drops if drops.has_its_columns else None


def _describe(drops: DropList) -> str:
    made_by = f" of `{drops.header.command}`" if drops.header else ""
    entries = f"{len(drops):,} {'entry' if len(drops) == 1 else 'entries'}"
    return f"The drop list{made_by} has {entries}, for {some_of((each.path for each in drops.outputs), 3)}."


def _choose(drops: DropList, config: ShowConfig) -> tuple[Counter[str], dict[str, list[dict[str, Any]]]]:
    """Count the entries that the options ask for by their reason, and return some of each reason."""
    query = build_query(config, resolve_sources(config.source, _distinct(drops, "source")) if config.source else [])
    if (reason := config.reason) is not None and reason not in (known := _distinct(drops, "reason")):
        hint = did_you_mean(reason, known) or f" The list's reasons are: {some_of(known)}."
        raise ConfigError(f"No entry has the reason {reason!r}.{hint}")
    query = {**query, "reason": [reason]} if reason else query
    counts: Counter[str] = Counter()
    for name, entries in _by_reason(drops.read(list(dict.fromkeys(["reason", *query]))), query):
        counts[name] += len(entries)
    if query and not counts:
        raise ConfigError(
            f"No entry of {drops.file.location} leaves out such a document. A copy that is kept has no entry. "
            "If you expected one, check the spelling."
        )

    rng = random.Random(config.seed)
    wanted = {
        name: np.sort(
            rng.sample(range(count), min(config.most_shown, count))
            if config.random
            else range(count)[: config.most_shown]
        )
        for name, count in counts.items()
    }
    examples: dict[str, list[dict[str, Any]]] = defaultdict(list)
    passed: Counter[str] = Counter()
    for name, entries in _by_reason(drops.read(), query):
        numbers = wanted[name] - passed[name]
        examples[name] += entries.take(numbers[(numbers >= 0) & (numbers < len(entries))]).to_pylist()
        passed[name] += len(entries)
        if all(len(examples[each]) == len(wanted[each]) for each in wanted):
            break
    return counts, examples


def _distinct(drops: DropList, name: str) -> list[str]:
    return sorted({value for entries in drops.read([name]) for value in pc.unique(entries[name]).to_pylist()})


def _by_reason(batches: Iterator[pa.RecordBatch], query: Query) -> Iterator[tuple[str, pa.RecordBatch]]:
    for batch in batches:
        entries = batch.take(matching_rows(batch, query))
        for name in pc.unique(entries["reason"]).to_pylist():
            yield name, entries.filter(pc.equal(entries["reason"], name))
