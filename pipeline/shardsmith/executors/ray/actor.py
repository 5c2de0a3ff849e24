"""What runs inside a Ray Data actor, and what is sent to it and back.

Tasks and their outcomes are pickled here and stay opaque to Ray, which logs the arguments that it can read.
"""

import pickle
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardsmith.core.errors import ConfigError, InternalError, ShardsmithError, classify
from shardsmith.core.process import tune_process
from shardsmith.core.results import Counts
from shardsmith.executors.ray.metrics import counts_of


def serialize(value: object) -> bytes:
    # A driver holds every task at once, and units are much alike.
    return zlib.compress(pickle.dumps(value), 1)


def deserialize(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


@dataclass(frozen=True)
class Work:
    job: bytes = field(repr=False)
    tasks: list[bytes] = field(repr=False)
    """Each is a list of units."""
    workers: int | None
    io_concurrency: int
    shared: dict[str, str]
    """Local files that every node must see, each with the input or output that it stands for."""


class Done(NamedTuple):
    units: int
    size: int
    tokens: int
    counts: Counts
    outcomes: bytes


class WorkerState:
    """A job as an actor holds it. Threads may share it, and take turns at computing."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._attempts: Any = None
        self._held = ExitStack()
        self._core, self._preparing = threading.Lock(), threading.Lock()

    def job(self) -> Any:
        with self._preparing:
            # Here and not in a constructor, where Ray would bury an error under restarts.
            self._attempts = self._attempts or self._prepare()
        return self._attempts.task

    def process(self, units: list[Any], advance: Callable[[int, int], None]) -> Any:
        self.job()
        return self._attempts.process_all(units, advance, self._each)

    def _each(self, function: Callable[[Any], Any], batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            with self._core:
                done = function(batch)
            yield done

    def _prepare(self) -> Any:
        import ray

        from shardsmith.executors.retry import Attempts
        from shardsmith.executors.task import libraries
        from shardsmith.tokenizer.kernels.library import one_thread

        versions, job = pickle.loads(self._pickled)
        if libraries() != versions:
            raise ConfigError(
                f"A Ray worker has {libraries()}, but the driver has {versions}, so their shards could differ. "
                "Install the same versions on every node."
            )
        # Ray does not limit Rust thread pools, and each actor has one core.
        self._held.enter_context(one_thread)
        # Ray gives a restarted actor the tasks that it died on, and one of them may be why.
        with warnings.catch_warnings(action="ignore"):  # It uses a deprecated property of Ray's own.
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        try:
            task = pickle.loads(job)
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"A Ray worker lacks the module {error.name}. Install the same packages on every node."
            ) from None
        attempts = Attempts(task, isolate=restarted)
        attempts.task.check_node()
        return attempts


def serialize_task(job: object) -> bytes:
    from shardsmith.executors.task import libraries

    return pickle.dumps((libraries(), pickle.dumps(job)))


class Actor:
    def __init__(self, work: Work) -> None:
        tune_process()
        self._job = WorkerState(work.job)

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa

        return pa.table({"done": [pickle.dumps(self._run(task)) for task in batch["task"].to_pylist()]})

    def _run(self, task: bytes) -> Done | ShardsmithError | InternalError:
        """Return a failure as a value, so that Ray neither logs it nor takes it for trouble of its own."""
        steps: list[tuple[int, int]] = []
        try:
            outcomes = self._job.process(deserialize(task), lambda *step: steps.append(step))
            size, tokens = sum(size for size, _ in steps), sum(tokens for _, tokens in steps)
            return Done(len(outcomes), size, tokens, counts_of(outcomes), serialize(outcomes))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A Rust panic is not an Exception.
            return classify(error)
