"""Run units on Ray Data actors, in whatever Ray session this process has.

Tasks and their outcomes are pickled here and stay opaque to Ray, which logs the arguments that it can read.
"""

import pickle
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, cast

from shardsmith.errors import ConfigError, ShardsmithError, StorageError

# Without a limit, Ray would retry a unit that kills its actor for ever.
_RETRIES = 3


@dataclass(frozen=True)
class Work:
    job: bytes = field(repr=False)
    tasks: list[bytes] = field(repr=False)
    """Each is a list of units."""
    workers: int | None


class _Actor:
    def __init__(self, work: Work) -> None:
        self._pickled = work.job
        self._job: Any = None

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa

        return pa.table({"done": [pickle.dumps(self._run(task)) for task in batch["task"].to_pylist()]})

    def _run(self, task: bytes) -> object:
        from shardsmith.tokenizer.tokenizers_backend import threads_per_call

        try:
            # Here and not in the constructor, where Ray would bury an error under restarts.
            self._job = self._job or _checked(*pickle.loads(self._pickled))
            # Ray does not limit Rust thread pools, and each actor has one core.
            steps: list[tuple[int, int]] = []
            with threads_per_call(1):
                outcomes = [self._job.process(unit, lambda *step: steps.append(step)) for unit in pickle.loads(task)]
            return sum(size for size, _ in steps), sum(tokens for _, tokens in steps), outcomes
        except ShardsmithError as error:
            return error


def _checked(job: Any, versions: dict[str, str]) -> Any:
    from shardsmith.execution.task import libraries

    if libraries() != versions:
        raise ConfigError(
            f"A Ray worker has {libraries()}, but the driver has {versions}, so their shards could differ. "
            "Install the same versions on every node."
        )
    job.check_node()
    return job


def map_on_actors(work: Work) -> Generator[bytes]:
    """Yield each task's pickled outcome. Tasks finish in any order."""
    import ray.data
    from ray.exceptions import RayError

    tasks = ray.data.from_items([{"task": task} for task in work.tasks], override_num_blocks=len(work.tasks))
    cpus = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    most = min(work.workers or cpus, len(work.tasks))
    dataset = tasks.map_batches(
        _Actor,
        fn_constructor_args=[Work(work.job, [], None)],
        batch_size=1,
        batch_format="pyarrow",
        # A busy cluster may not have every core free at once, and the job should start regardless.
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=most, initial_size=min(most, cpus), max_tasks_in_flight_per_actor=2
        ),
        num_cpus=1,
        max_task_retries=_RETRIES,
    )
    # The dataset's own copy of the context: the caller's stays as it is.
    dataset.context.enable_progress_bars = False
    # A unit gives no output until it is done, and a huge gzip file can take hours.
    dataset.context.execution_no_progress_timeout_s = -1
    dataset.context.print_on_execution_start = False
    try:
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
            yield from cast(Any, batch)["done"].to_pylist()
    except RayError as error:
        cause = str(getattr(error, "cause", None) or error).strip().splitlines()
        raise StorageError(
            f"Ray could not finish the job: {type(error).__name__}: {' '.join(cause)[:300]} "
            "Check that every node has shardsmith and enough memory, then run again; finished work is kept."
        ) from None
