"""Run units on Ray Data actors, in whatever Ray session this process has: the driver's side."""

import inspect
import pickle
import warnings
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from shardsmith.core.errors import ConfigError, InternalError, ShardsmithError, StorageError, format_bug
from shardsmith.core.metrics import Metric
from shardsmith.core.process import BORROWING
from shardsmith.executors.ray.actor import Actor, Done, Work, store_task

# Without a limit, Ray would retry a unit that kills its actor for ever. But until it has given up on a lost node,
# which can take a minute, it also spends a retry on each failure to reach the actor, at most 5 seconds apart.
_RETRIES = 30
_ANSWER_SECONDS = 60


def require_shared(paths: dict[str, str]) -> None:
    """Check that every node sees these paths. A node that joins later is checked by its first actor."""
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
    """Yield the answer for each bundle, in any order."""
    with explain_ray_errors():
        yield from drain(_build_dataset(work))


def _build_dataset(work: Work) -> Any:
    import ray.data

    require_shared(work.shared)
    bundles = ray.data.from_items(
        [{"bundle": bundle} for bundle in work.bundles], override_num_blocks=len(work.bundles)
    )
    work.bundles.clear()
    room = max(int(ray.cluster_resources().get("CPU", 1)) // work.actor_cores, 1)
    most = min(work.workers or bundles.count(), bundles.count())
    # The first actor to start must not take bundles that would leave a later one with none.
    share = max(bundles.count() // (work.workers or room), 1)
    threads = min(work.actor_cores * work.io_concurrency, share)
    options: dict[str, Any] = {"max_tasks_in_flight_per_actor": min(max(threads, 2 * work.actor_cores), share)}
    if "enable_true_multi_threading" in inspect.signature(ray.data.ActorPoolStrategy).parameters:
        options["enable_true_multi_threading"] = threads > 1
    else:
        # Ray 2.52 runs an actor's calls one at a time.
        threads = 1
    # A busy cluster may not have every core free at once, and the job should start regardless.
    pool = ray.data.ActorPoolStrategy(min_size=1, max_size=most, initial_size=min(most, room), **options)
    dataset = on_actors(
        bundles,
        Actor,
        fn_constructor_args=[store_task(work.task, work.actor_cores)],
        batch_size=1,
        compute=pool,
        num_cpus=work.actor_cores,
        max_concurrency=threads,
    )
    # By default Ray adds an actor only when each has nearly two bundles for each of its threads, and ours never have.
    # All bundles are known from the start, so the pool should grow while any wait, and shrink only when none do.
    dataset.context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.1
    dataset.context.autoscaling_config.actor_pool_util_downscaling_threshold = -1
    # Until a first bundle is done, older releases reserve two blocks of this size for each. Our answers are small.
    dataset.context.target_max_block_size = 1 << 20
    dataset.context.enable_progress_bars = False
    # A unit gives no output until it is done, and a huge gzip file can take hours.
    dataset.context.execution_no_progress_timeout_s = -1
    dataset.context.print_on_execution_start = False
    return dataset


def on_actors(dataset: Any, actor: type, **options: Any) -> Any:
    """Call `map_batches` with a limit on retries. The result has its own copy of the caller's `DataContext`."""
    with BORROWING, warnings.catch_warnings():
        # Ray 2.61 warns of extra options, though it has no other way to limit the retries.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        mapped = type(dataset).copy(dataset, _deep_copy=True)
        mapped = mapped.map_batches(actor, batch_format="pyarrow", max_task_retries=_RETRIES, **options)
    # A skipped block would be rows that no one has accounted for.
    mapped.context.max_errored_blocks = 0
    # Otherwise Ray wraps an actor's exception in one of its own, and a bug would look like trouble with the cluster.
    mapped.context.raise_original_map_exception = True
    return mapped


def drain(dataset: Any) -> Generator[Done]:
    """Run a dataset whose one column holds a pickled `Done` or error in each row."""
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
        for done in map(pickle.loads, cast(Any, batch)["done"].to_pylist()):
            if isinstance(done, ShardsmithError | InternalError):
                raise done
            add_metrics(done.metrics)
            yield done


def add_metrics(amounts: Counter[Metric]) -> None:
    """Add to Ray's counters. Only the driver does so, as outcomes arrive, so a unit that is retried counts once."""
    for metric, amount in amounts.items():
        # Ray refuses to add 0.
        if amount:
            labels = dict(metric.labels)
            _counter(metric.name, metric.description, tuple(labels)).inc(amount, labels)


@cache
def _counter(name: str, description: str, labels: tuple[str, ...]) -> Any:
    from ray.util import metrics

    return metrics.Counter(f"shardsmith_{name}", description, labels)


@contextmanager
def explain_ray_errors(*passing: type[Exception]) -> Iterator[None]:
    """Turn Ray's own failures into a `StorageError`, and a bug that Ray only reports into an `InternalError`."""
    from ray.exceptions import RayError

    try:
        yield
    except passing:
        raise
    except RayError as error:
        if _is_bug(error):
            raise InternalError(format_bug(error)) from None
        cause = str(getattr(error, "cause", None) or error).strip().splitlines()
        raise StorageError(
            f"Ray could not finish the job: {type(error).__name__}: {' '.join(cause)[:300]} "
            "Check that every node has shardsmith and enough memory, then run again; finished work is kept."
        ) from None


def _is_bug(error: Exception) -> bool:
    """Return whether the code on an actor raised an exception that neither Ray nor the node is to blame for."""
    from ray.exceptions import RayActorError, RayError, RayTaskError

    if isinstance(error, RayActorError) and error.actor_init_failed:
        # Ray keeps only the text of that exception.
        return "ModuleNotFoundError" not in str(error)
    if not isinstance(error, RayTaskError):
        return False
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    return not isinstance(cause, RayError | ImportError | MemoryError | OSError | KeyboardInterrupt | SystemExit)
