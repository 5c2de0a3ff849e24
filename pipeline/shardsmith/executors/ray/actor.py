"""What runs inside a Ray Data actor, and what is sent to it and back.

Tasks, units and outcomes are pickled here and stay opaque to Ray, which logs the arguments that it can read.
"""

import pickle
import threading
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardsmith.core.errors import ConfigError, InternalError, ShardsmithError, classify
from shardsmith.core.metrics import INPUT_BYTES, UNITS, Metric
from shardsmith.core.process import libraries, tune_process
from shardsmith.executors.retry import Attempts
from shardsmith.executors.task import Worker


def serialize(value: object) -> bytes:
    # A driver holds every bundle at once, and units are much alike.
    return zlib.compress(pickle.dumps(value), 1)


def deserialize(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


def serialize_task(task: object) -> bytes:
    return pickle.dumps((libraries(), pickle.dumps(task)))


@dataclass(frozen=True)
class Work:
    """A task and its units, as they are handed to a Ray session."""

    task: bytes = field(repr=False)
    bundles: list[bytes] = field(repr=False)
    workers: int | None
    actor_cores: int
    io_concurrency: int
    shared: dict[str, str]
    """Local files that every node must see, each with the input or output that it stands for."""


class Done(NamedTuple):
    """An actor's answer for one bundle."""

    input_bytes: int
    items_made: int
    metrics: Counter[Metric]
    outcomes: bytes


@dataclass
class _ActorWorker(Worker):
    """Adds up one bundle's progress. An actor's threads take turns on its cores."""

    cores: threading.Semaphore
    input_bytes: int = 0
    items_made: int = 0

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            with self.cores:
                result = function(item)
            yield result

    def advance(self, input_bytes: int, items_made: int) -> None:
        self.input_bytes += input_bytes
        self.items_made += items_made


class WorkerState:
    """The task that an actor's threads share. Its first use loads it: Ray would bury an error in a constructor."""

    def __init__(self, stored_task: Any, cores: int) -> None:
        self._stored_task, self._cores = stored_task, cores
        self._attempts: Attempts[Any, Any] | None = None
        self._held = ExitStack()
        self._loading = threading.Lock()

    def attempts(self) -> Attempts[Any, Any]:
        with self._loading:
            self._attempts = self._attempts or self._load()
            return self._attempts

    def _load(self) -> Attempts[Any, Any]:
        import ray

        versions, pickled = pickle.loads(ray.get(self._stored_task))
        if libraries() != versions:
            raise ConfigError(
                f"A Ray worker has {libraries()}, but the driver has {versions}, so their shards could differ. "
                "Install the same versions on every node."
            )
        # Ray gives a restarted actor the bundles that it died on, and one of them may be why.
        with warnings.catch_warnings(action="ignore"):  # This uses a deprecated property of Ray's own.
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        try:
            task = pickle.loads(pickled)
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"A Ray worker lacks the module {error.name}. Install the same packages on every node."
            ) from None
        task.check_node()
        self._held.enter_context(task.limit_threads())
        return Attempts(task, isolate=restarted, cores=self._cores)


def store_task(pickled: bytes, cores: int = 1) -> Callable[[], WorkerState]:
    """Put a serialized task in Ray's object store, and return the constructor argument that gives it to an actor.

    The argument must be small: older releases of Ray free a large one, and can then never restart the actor.
    """
    import ray

    stored_task = ray.put(pickled)
    return lambda: WorkerState(stored_task, cores)


class Actor:
    """The callable that Ray Data maps over a table of bundles."""

    def __init__(self, new_state: Callable[[], WorkerState]) -> None:
        tune_process()
        self._state = new_state()

    def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        return pa.table({"done": [pickle.dumps(self._run(bundle)) for bundle in table["bundle"].to_pylist()]})

    def _run(self, bundle: bytes) -> Done | ShardsmithError | InternalError:
        """Return a failure as a value, so that Ray neither logs it nor takes it for trouble of its own."""
        try:
            attempts = self._state.attempts()
            worker = _ActorWorker(attempts.cores)
            outcomes = [attempts.process(unit, worker) for unit in deserialize(bundle)]
            metrics = Counter({UNITS: len(outcomes), INPUT_BYTES: worker.input_bytes})
            for outcome in outcomes:
                metrics += attempts.task.metrics(outcome)
            return Done(worker.input_bytes, worker.items_made, metrics, serialize(outcomes))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A Rust panic is not an Exception.
            return classify(error)
