"""`tokenize`: a dataset of text or conversations to a dataset of token rows, and one of rejects."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec
import pyarrow as pa
import ray.data

from shardsmith.build.conditions import refuse_unknown_columns
from shardsmith.build.manifest import refuse_nothing_kept
from shardsmith.build.pipeline import PipelineTask
from shardsmith.build.ray_dataset.blocks import Pipelines, first_schema, map_blocks, own_errors
from shardsmith.build.sink import drain
from shardsmith.build.text_pipeline import text_pipeline
from shardsmith.build.units import Unit
from shardsmith.config.commands import TokenizeConfig
from shardsmith.core.batch import Batch
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.core.ledger import REJECT_SCHEMA, Ledger, Loss
from shardsmith.core.metrics import UNITS, metrics_of
from shardsmith.core.results import Counts, Tokenized, total
from shardsmith.dataset.budget import Account, Budget
from shardsmith.dataset.shard_writer import as_stored
from shardsmith.executors.ray.actor_pool import add_metrics
from shardsmith.executors.task import Worker
from shardsmith.formats import parquet, provenance
from shardsmith.formats.base import ShardSpec

_REASON, _DETAIL = "reject_reason", "reject_detail"
_ABOUT = "shardsmith_block"
_WHOLE: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}
_NOT_GIVEN = ("source", "row", "id")
"""The dataset's own columns say where a row came from."""


class _About(msgspec.Struct):
    """A block's summary. It travels in the block's first output row, since Ray may split and join blocks."""

    counts: Counts
    loss: Loss
    token_columns: list[str]
    reject_columns: list[str]


class _Outcome(NamedTuple):
    tokens: pa.Table
    rejects: pa.Table
    counts: Counts
    loss: Loss


@dataclass(frozen=True)
class _Tokenizing(PipelineTask[_Outcome]):
    pipelines: Pipelines
    rejects_poison_rows: ClassVar[bool] = True

    def process(self, unit: Unit, worker: Worker) -> _Outcome:
        pipeline, ledger = self.pipelines.for_unit(unit), Ledger()
        spec = ShardSpec(pipeline.recipe, pipeline.encoder.spec.name, unit.layout.has_mask)
        schema = provenance.table_schema(spec)
        tokens: list[pa.RecordBatch] = []
        rejects = [REJECT_SCHEMA.empty_table()]

        def keep(documents: Batch) -> Batch:
            if len(documents):
                tokens.extend(parquet.table(rows, schema) for rows in as_stored(documents, pipeline.recipe, ledger))
            if (dropped := ledger.settle().rejects) is not None:
                rejects.append(dropped)
            return documents

        drain(pipeline, unit, ledger, worker, keep)
        counts, loss = ledger.tally.counts()[0], ledger.losses.get(0, Loss())
        return _Outcome(pa.Table.from_batches(tokens, schema), pa.concat_tables(rejects), counts, loss)

    def on_block(self, block: pa.Table, process: Callable[[Unit], Any]) -> pa.Table:
        unit = self.pipelines.unit(block)
        tokens, rejects, counts, loss = process(unit)
        columns = unit.layout.columns
        # The columns of a template, and a struct around the text, hold more than the text.
        texts = [name for name in columns.main if name in block.column_names and not columns.template]
        others = block.drop_columns(texts).replace_schema_metadata()
        ours = {name: tokens[name] for name in tokens.column_names if name not in _NOT_GIVEN}
        if taken := sorted({*ours, _REASON, _DETAIL, _ABOUT}.intersection(block.column_names)):
            raise ConfigError(f"The dataset has columns that tokenize writes: {some_of(taken)}. Rename or drop them.")
        kept = pa.table(ours | {name: _take(others[name], tokens["row"]) for name in others.column_names})
        why = {_REASON: rejects["reason"], _DETAIL: rejects["detail"]}
        dropped = pa.table({name: _take(block[name], rejects["row"]) for name in block.column_names} | why)
        both = pa.concat_tables([kept, dropped], promote_options="default")
        if not len(both):
            # The filters have left no row to carry the summary.
            both = pa.table({field.name: pa.nulls(1, field.type) for field in both.schema})
        about = msgspec.json.encode(_About(counts, loss, kept.column_names, dropped.column_names))
        return both.append_column(_ABOUT, pa.chunked_array([[about], pa.nulls(len(both) - 1, pa.binary())]))


def _take(values: pa.ChunkedArray, rows: pa.ChunkedArray) -> pa.ChunkedArray:
    return values.cast(_without_views(values.type)).take(rows)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Arrow cannot take from views."""
    fields = [field.with_type(_without_views(field.type)) for field in map(kind.field, range(kind.num_fields))]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(*fields[0].type, kind.keys_sorted)
    if fields and fields[0] != kind.field(0):
        return pa.large_list(fields[0])
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _side(block: pa.Table, rejected: bool, names: list[str]) -> pa.Table:
    side = block.select([name for name in names if name in block.column_names])
    return side.filter(block[_REASON if rejected else "input_ids"].is_valid())


def tokenize(config: TokenizeConfig) -> Tokenized:
    pipeline = text_pipeline(config)
    refuse_unknown_columns(config.where, lambda _: [first_schema(config.dataset)])
    with own_errors():
        # Two datasets that branch from a lazy one would each compute it.
        both = map_blocks(config.dataset, _Tokenizing(Pipelines.of(pipeline, config)), config.workers).materialize()
        abouts = both.map_batches(lambda block: block.select([_ABOUT]).drop_null(), **_WHOLE).take_all()
    blocks = [msgspec.json.decode(row[_ABOUT], type=_About) for row in abouts]
    counts = total(block.counts for block in blocks)
    add_metrics(Counter({UNITS: len(blocks)}) + metrics_of(counts))

    def side(rejected: bool) -> ray.data.Dataset:
        names = (name for block in blocks for name in (block.reject_columns if rejected else block.token_columns))
        rows: ray.data.Dataset = both.map_batches(_side, fn_args=[rejected, list(dict.fromkeys(names))], **_WHOLE)
        return rows

    result = Tokenized(side(False), side(True), counts, pipeline.encoder.spec.special, pipeline.encoder.spec.notes)
    look = "The error's `result.rejects` has each row's cause."
    try:
        refuse_nothing_kept(counts, look)
        accounts = {f"block {number}": Account(block.counts, block.loss) for number, block in enumerate(blocks)}
        Budget(config.max_reject_rows, config.max_reject_share, look).enforce(accounts, {}, "the dataset")
    except DataError as error:
        error.result = result
        raise
    return result
