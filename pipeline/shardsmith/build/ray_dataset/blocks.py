"""Each block of a dataset as an input file, so that it meets the readers and steps that any file does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa
import ray.data
from fsspec import AbstractFileSystem
from ray.data.extensions import ArrowPythonObjectType
from ray.exceptions import RayTaskError

from shardsmith.build.conversations import for_conversations
from shardsmith.build.pipeline import Pipeline
from shardsmith.build.units import Unit
from shardsmith.chat.setup import find_chat
from shardsmith.chat.spec import Chat
from shardsmith.config.commands import EncodeConfig
from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, DataError, InternalError, ShardsmithError, classify
from shardsmith.executors.ray.actor import WorkerState, serialize_task, store_task
from shardsmith.executors.ray.actor_pool import explain_ray_errors, on_actors
from shardsmith.executors.task import SERIAL
from shardsmith.sources.columns import ColumnError, choose_columns, choose_in_schema, with_named_columns
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location

PREFIX = "block-"
"""A block's source is this and a digest of its content, as nothing else about it is the same in the next run."""
_FEW_CORES = 2
_SAMPLED_ROWS = 1000


class _Held(AbstractFileSystem):  # type: ignore[misc]
    """One file in memory. It pickles with its bytes, so that a child process can try its rows."""

    protocol = "dataset"
    cachable = False

    def __init__(self, data: pa.Buffer) -> None:
        super().__init__()
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (self._data,)

    def info(self, path: str) -> dict[str, Any]:
        return {"size": self._data.size}

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        return bytes(memoryview(self._data)[start:end])


@dataclass(frozen=True)
class Pipelines:
    """Chooses the text or the chat pipeline for each block. Asking Ray for the schema would compute a block twice."""

    text: Pipeline
    chat: Chat | ConfigError | None

    @classmethod
    def of(cls, pipeline: Pipeline, config: EncodeConfig) -> "Pipelines":
        try:
            return cls(pipeline, find_chat(pipeline.encoder, config))
        except ConfigError as error:
            if config.chat_template:
                raise
            return cls(pipeline, error)

    @cached_property
    def _of_conversations(self) -> Pipeline:
        if isinstance(self.chat, ConfigError):
            raise self.chat
        return for_conversations(self.text, self.chat, "The dataset")

    def for_unit(self, unit: Unit) -> Pipeline:
        return self._of_conversations if unit.layout.columns.needs_template else self.text

    def unit(self, block: pa.Table) -> Unit:
        options = self.text.source.options
        try:
            if not (chosen := choose_columns(block.schema.names, options)).chat:
                _refuse_objects(block.schema, chosen.main)
            columns = replace(choose_in_schema(block.schema, options), rivals=())
            columns = with_named_columns(columns, block.schema, options)
        except ColumnError as error:
            raise ConfigError(f"Cannot use the dataset: {error}") from None
        block = block.select(columns.all_names).replace_schema_metadata().combine_chunks()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, block.schema) as stream:
            stream.write_table(block)
        data = sink.getvalue()
        location = Location(_Held(data), PREFIX + digest(data)[:24])
        (unit,) = self.text.source.units(InputFile(location.path, location, location.stat(), root=None))
        columns = replace(unit.layout.columns, unused=columns.unused)
        return replace(unit, layout=replace(unit.layout, tail=location.path, columns=columns))


def _refuse_objects(schema: pa.Schema, texts: list[str]) -> None:
    if any(field.name in texts and isinstance(field.type, ArrowPythonObjectType) for field in schema):
        raise DataError(
            "A block's text column holds Python objects that Ray could not store as text, such as a number or "
            "a lone surrogate among strings. In an earlier step, make each value bytes: "
            "str(value).encode(errors='surrogatepass'). Those that are not UTF-8 then become rejects."
        )


class Stage(Protocol):
    """A task that also knows what to make of a whole block."""

    def on_block(self, block: pa.Table, process: Callable[[Unit], Any]) -> pa.Table:
        """`process` calls the task's own `process`, and sees to retries and crashes."""


class _Tokenize:
    def __init__(self, new_state: Callable[[], WorkerState]) -> None:
        self._state = new_state()

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        if not len(block):
            return
        try:
            attempts: Any = self._state.attempts()
            done = attempts.task.on_block(block, lambda unit: attempts.process(unit, SERIAL))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            # The driver can then tell a bug of ours from one in the caller's own steps.
            raise classify(error) from None
        yield done


def first_schema(dataset: Any) -> pa.Schema:
    """Find the types of a dataset's columns. This computes its first rows a second time."""
    batches = dataset.limit(_SAMPLED_ROWS).iter_batches(batch_size=_SAMPLED_ROWS, batch_format="pyarrow")
    return next(iter(batches), pa.table({})).schema


def map_blocks(dataset: ray.data.Dataset, stage: Stage, workers: int | None) -> ray.data.Dataset:
    # On a tiny cluster, actors that held cores could leave none to the steps that feed them.
    cpus = int(ray.cluster_resources().get("CPU", 0))
    shares = 0 < cpus <= _FEW_CORES
    mapped: ray.data.Dataset = on_actors(
        dataset,
        _Tokenize,
        fn_constructor_args=[store_task(serialize_task(stage))],
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers or (cpus if shares else None)),
        num_cpus=int(not shares),
    )
    mapped.context.execution_options.preserve_order = True
    return mapped


@contextmanager
def own_errors() -> Iterator[None]:
    """Ours come out as they were raised. Those of the caller's own steps are the caller's."""
    with explain_ray_errors(RayTaskError):
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, ShardsmithError | InternalError):
                raise error.cause from None
            raise
