"""Count the documents and tokens of an output for each value of a kept column, such as `language`."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Flags, Offsets
from shardsmith.core.column_paths import all_paths, column_at, type_at
from shardsmith.core.columns import TAR_MEMBER, TAR_ROW
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.core.inherited import OTHER_PLACE
from shardsmith.dataset.damage import check_reads, explain_damage
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import Shard
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.sources.layout import as_text
from shardsmith.storage import for_each

NULL = "(null)"
"""What stands for a missing value among the others, which are all spelled as text."""
MOST_VALUES = 2000
"""A column with more values than this, such as a URL, is counted only if it is asked for."""
_SHARDS_AT_A_TIME = 16
_OUR_COLUMNS = (*OTHER_PLACE.names, TAR_MEMBER, TAR_ROW)


@dataclass
class ValueCounts:
    documents: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)

    def add(self, other: "ValueCounts") -> None:
        self.documents.update(other.documents)
        self.tokens.update(other.tokens)

    def ranked(self) -> list[str]:
        """Return the values, those with the most tokens first."""
        return sorted(self.tokens, key=lambda value: (-self.tokens[value], value))


def choose_columns(kept: pa.Schema, asked: list[str]) -> list[str]:
    """Return the columns that were asked for, or else each kept one that could name a group: text, integer or flag."""
    paths = {path: type_at(kept, path) for path in all_paths(kept)}
    for name in asked:
        if name not in paths:
            found = (
                f"It keeps {some_of(map(repr, paths), 20)}.{did_you_mean(name, paths)}" if paths else "It keeps none."
            )
            raise ConfigError(
                f"The output has no column {name!r}. {found} Keep one with `shardsmith run --keep-columns`."
            )
        if pa.types.is_nested(paths[name]):
            raise ConfigError(f"The column {name!r} holds {paths[name]}. Give --by a column of single values.")
    is_label = pa.types.is_string, pa.types.is_integer, pa.types.is_boolean
    labels = [name for name, kind in paths.items() if name not in _OUR_COLUMNS and any(test(kind) for test in is_label)]
    return list(dict.fromkeys(asked)) or labels


def count_values(output: DatasetReader, names: list[str], most_values: int | None) -> dict[str, ValueCounts]:
    """Count each of these columns over all shards. A column is given up once it has more than `most_values`."""
    totals = {name: ValueCounts() for name in names}
    shards = output.manifest.shards
    for start in range(0, len(shards), _SHARDS_AT_A_TIME):
        if not totals:
            break
        some = shards[start : start + _SHARDS_AT_A_TIME]
        for counts in for_each(
            lambda shard: _count_shard(output, shard, list(totals), most_values), some, [output.folder]
        ):
            for name in list(totals):
                if name in counts:
                    totals[name].add(counts[name])
                if name not in counts or (most_values and len(totals[name].tokens) > most_values):
                    del totals[name]
    return totals


def _count_shard(output: DatasetReader, shard: Shard, names: list[str], most: int | None) -> dict[str, ValueCounts]:
    file = check_reads(output.input(shard))
    with explain_damage(file):
        reader = ShardReader(file, output.head.recipe)
        pieces = reader.provenance
        columns = {name: column_at(pieces, name) for name in names}
        columns = {name: each for name, each in columns.items() if not most or len(each.unique()) <= most}
        if not columns:
            return {}
        tokens = reader.piece_lengths()
    # A document that was cut counts with its first piece.
    is_first = pieces["piece"].to_numpy() == 0 if "piece" in pieces.schema.names else np.ones(len(pieces), bool)
    return {name: _count(values, tokens, is_first) for name, values in columns.items()}


def _count(values: pa.Array, tokens: Offsets, is_first: Flags) -> ValueCounts:
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    groups = encoded.indices.to_numpy()
    labels = as_text(encoded.dictionary).fill_null(NULL).to_pylist()
    sums = (np.bincount(groups, weights).astype(np.int64).tolist() for weights in (is_first, tokens))
    counts = ValueCounts()
    for label, documents, total in zip(labels, *sums, strict=True):
        counts.documents[label] += documents
        counts.tokens[label] += total
    return counts
