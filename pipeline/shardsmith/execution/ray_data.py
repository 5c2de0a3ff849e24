"""Run units on Ray Data actors, in whatever Ray session this process has.

Tasks and their outcomes are pickled here and stay opaque to Ray, which logs the arguments that it can read.
"""

import pickle
import threading
import warnings
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

from shardsmith.errors import ConfigError, ShardsmithError, StorageError
from shardsmith.execution.metrics import Metrics, counts_of
from shardsmith.result import Counts

# Without a limit, Ray would retry a unit that kills its actor for ever.
_RETRIES = 3
_ANSWER_SECONDS = 60


def packed(value: object) -> bytes:
    # A driver holds every task at once, and units are much alike.
    return zlib.compress(pickle.dumps(value), 1)


def unpacked(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


@dataclass(frozen=True)
class Work:
    job: bytes = field(repr=False)
    tasks: list[bytes] = field(repr=False)
    """Each is a list of units."""
    workers: int | None
    lanes: int
    shared: dict[str, str]
    """Local files that every node must see, each with the input or output that it stands for."""


class Done(NamedTuple):
    units: int
    size: int
    tokens: int
    counts: Counts
    outcomes: bytes


class Hired:
    """A job as an actor holds it. Threads may share it, and take turns at computing."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._attempts: Any = None
        self._held = ExitStack()
        self._core = threading.Lock()

    def job(self) -> Any:
        with self._core:
            # Here and not in a constructor, where Ray would bury an error under restarts.
            self._attempts = self._attempts or self._prepare()
        return self._attempts.task

    def process(self, unit: Any, advance: Callable[[int, int], None]) -> Any:
        self.job()
        return self._attempts.process(unit, advance, self._each)

    def _each(self, function: Callable[[Any], Any], batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            with self._core:
                done = function(batch)
            yield done

    def _prepare(self) -> Any:
        import ray

        from shardsmith.execution.attempts import Attempts
        from shardsmith.execution.task import libraries
        from shardsmith.tokenizer.library import threads_per_call

        versions, job = pickle.loads(self._pickled)
        if libraries() != versions:
            raise ConfigError(
                f"A Ray worker has {libraries()}, but the driver has {versions}, so their shards could differ. "
                "Install the same versions on every node."
            )
        # Ray does not limit Rust thread pools, and each actor has one core.
        self._held.enter_context(threads_per_call(1))
        # Ray gives a restarted actor the tasks that it died on, and one of them may be why.
        with warnings.catch_warnings(action="ignore"):  # It uses a deprecated property of Ray's own.
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        attempts = Attempts(pickle.loads(job), isolate=restarted)
        attempts.check_node()
        return attempts


def for_hire(job: object) -> bytes:
    from shardsmith.execution.task import libraries

    return pickle.dumps((libraries(), pickle.dumps(job)))


class _Actor:
    def __init__(self, work: Work) -> None:
        self._job = Hired(work.job)

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa

        return pa.table({"done": [pickle.dumps(self._run(task)) for task in batch["task"].to_pylist()]})

    def _run(self, task: bytes) -> Done | ShardsmithError:
        steps: list[tuple[int, int]] = []
        try:
            outcomes = [self._job.process(unit, lambda *step: steps.append(step)) for unit in unpacked(task)]
        except ShardsmithError as error:
            return error
        size, tokens = sum(size for size, _ in steps), sum(tokens for _, tokens in steps)
        return Done(len(outcomes), size, tokens, counts_of(outcomes), packed(outcomes))


def require_shared(paths: dict[str, str]) -> None:
    """Ask every node before any work. One that joins later is asked by its first actor."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    listed = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node for node in listed if node["Alive"] and node["Resources"].get("CPU")]
    own = ray.get_runtime_context().get_node_id()
    unseen = ray.remote(num_cpus=0)(lambda: [path for path in paths if not Path(path).exists()])
    asked = {
        unseen.options(scheduling_strategy=OnNode(node["NodeID"], soft=False)).remote(): node["NodeName"]
        for node in nodes
        if paths and node["NodeID"] != own
    }
    for answer, node in asked.items():
        # A node that has just been lost will do no work.
        with suppress(ray.exceptions.RayError):
            for path in ray.get(answer, timeout=_ANSWER_SECONDS):
                raise ConfigError(
                    f"The Ray node {node} cannot see {paths[path]}. "
                    "Use object storage, or a disk that every node mounts at that path."
                )


def map_on_actors(work: Work) -> Generator[Done]:
    """Tasks finish in any order."""
    import ray.data

    require_shared(work.shared)
    tasks = ray.data.from_items([{"task": task} for task in work.tasks], override_num_blocks=len(work.tasks))
    work.tasks.clear()
    cpus = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    # A cluster that scales itself grows only for actors that wait for a core.
    most = min(work.workers or cpus, tasks.count())
    pool = ray.data.ActorPoolStrategy(
        # A busy cluster may not have every core free at once, and the job should start regardless.
        min_size=1,
        max_size=most,
        initial_size=min(most, cpus),
        max_tasks_in_flight_per_actor=max(work.lanes, 2),
        max_concurrent_calls_per_actor=work.lanes,
        enable_true_multi_threading=work.lanes > 1,
    )
    dataset = on_actors(tasks, _Actor, fn_constructor_args=[work], batch_size=1, compute=pool, num_cpus=1)
    dataset.context.enable_progress_bars = False
    # A unit gives no output until it is done, and a huge gzip file can take hours.
    dataset.context.execution_no_progress_timeout_s = -1
    dataset.context.print_on_execution_start = False
    with explained():
        yield from drain(dataset)


def on_actors(dataset: Any, actor: type, **options: Any) -> Any:
    """`map_batches` with a limit on retries, and with a context that can be changed without changing the caller's."""
    with warnings.catch_warnings():
        # Ray 2.61 warns of extra options, though it has no other way to set this one.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        mapped = type(dataset).copy(dataset, _deep_copy=True)
        mapped = mapped.map_batches(actor, batch_format="pyarrow", max_task_retries=_RETRIES, **options)
    # Whatever is passed over would be rows that no one has accounted for.
    mapped.context.max_errored_blocks = 0
    return mapped


def drain(dataset: Any) -> Generator[Done]:
    """Run a dataset whose one column holds a pickled `Done` or error in each row."""
    metrics = Metrics()
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
        for done in map(pickle.loads, cast(Any, batch)["done"].to_pylist()):
            if isinstance(done, ShardsmithError):
                raise done
            metrics.add(done.units, done.size, done.counts)
            yield done


@contextmanager
def explained(*passing: type[Exception]) -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except passing:
        raise
    except RayError as error:
        cause = str(getattr(error, "cause", None) or error).strip().splitlines()
        raise StorageError(
            f"Ray could not finish the job: {type(error).__name__}: {' '.join(cause)[:300]} "
            "Check that every node has shardsmith and enough memory, then run again; finished work is kept."
        ) from None
