"""Run a scan's tasks on either executor, and save each unit's outcome so that a rerun skips the unit.

The outcomes lie in a hidden work folder beside the drop list, which is removed once the list is written.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import msgspec
import pyarrow as pa

from shardsmith._version import __version__
from shardsmith.config.commands import ScanConfig
from shardsmith.core.digests import BLOCK_CHECKSUM_BYTES, block_checksum, digest
from shardsmith.core.errors import ConfigError, StorageError
from shardsmith.dataset.drop_list import content_digest
from shardsmith.executors.selection import Executors
from shardsmith.executors.task import Task, Worker, WorkUnit
from shardsmith.scanning.corpus import Corpus
from shardsmith.storage import Location, for_each, is_scratch, scratch_name

# So many outcomes are fetched at a time from remote storage.
_READ_AHEAD = 32


class NumberedUnit(WorkUnit, Protocol):
    @property
    def number(self) -> int:
        """No two units of one task have the same number."""


_Unit = TypeVar("_Unit", bound=NumberedUnit)


@dataclass(frozen=True)
class WorkFolder:
    """The scratch files of one job. Their names depend on its `key`, so that no other job's files are ever read."""

    folder: Location
    key: str

    @property
    def marker(self) -> Location:
        """The file that is written first. Without it, a rerun starts afresh."""
        return self.file("marker")

    def file(self, name: str) -> Location:
        return self.folder / scratch_name(digest(f"{self.key} {name}".encode()))

    def check_node(self) -> None:
        if self.marker.read() is None:
            raise ConfigError(f"A Ray worker cannot see {self.folder}. Put -o on storage that every node shares.")

    def save(self, name: str, outcome: pa.RecordBatch) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, outcome.schema) as writer:
            writer.write_batch(outcome)
        data = sink.getvalue().to_pybytes()
        self.file(name).write([data, block_checksum(data)], durable=False)

    def load(self, name: str) -> pa.RecordBatch | None:
        """Return None if the outcome is missing, or damaged as it may be after a power cut."""
        stored = memoryview(self.file(name).read() or b"")
        data = stored[:-BLOCK_CHECKSUM_BYTES]
        if block_checksum(data) != stored[-BLOCK_CHECKSUM_BYTES:]:
            return None
        return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()

    def clear(self) -> None:
        """Remove the scratch files of this job and of any earlier one, but nothing else."""
        self.marker.remove()
        paths = list(filter(is_scratch, self.folder.files()))
        for_each(lambda path: self.folder.at(path).remove(), paths, [self.folder])


@dataclass(frozen=True)
class _SavingTask(Task[_Unit, int], Generic[_Unit]):
    """Runs another task, and saves its outcomes instead of sending them to the driver."""

    task: Task[_Unit, pa.RecordBatch]
    work: WorkFolder
    stage: int

    def process(self, unit: _Unit, worker: Worker) -> int:
        self.work.save(f"{self.stage} {unit.number}", self.task.process(unit, worker))
        return unit.number

    def check_node(self) -> None:
        self.work.check_node()
        self.task.check_node()

    def limit_threads(self) -> AbstractContextManager[None]:
        return self.task.limit_threads()


class Checkpoints:
    """Runs the tasks of one job, in the same order on every rerun.

        with Checkpoints(config, corpus, {"similarity": 0.8}) as checkpoints:
            entries = checkpoints.run("Scanning", task, corpus.units)
            write_drop_list(corpus.target, entries, ...)

    `settings` holds all that the outcomes depend on, besides the corpus. Work that was done with others is discarded.
    """

    def __init__(self, config: ScanConfig, corpus: Corpus, settings: Mapping[str, Any]) -> None:
        digests = [(content_digest(output.manifest), output.head.recipe.digest()) for output in corpus.outputs]
        name = f".{corpus.target.path.rpartition('/')[2]}.work"
        key = digest(msgspec.json.encode([__version__, digests, len(corpus.units), settings]))
        self.work = WorkFolder(corpus.target.parent / name, key)
        probed = self.work.folder.path if self.work.folder.is_local else config.output
        self._executors = Executors(config, config.inputs, probed)
        self._executors.check(corpus.units)
        self.executor = self._executors.choose(corpus.units)
        self.resumed_units = 0
        """The units, of all tasks, that an earlier run had finished."""
        self._stages = 0
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.work.folder.locked())
            if self.work.marker.read() is None:
                self.work.clear()
                self.work.marker.write(b"shardsmith keeps the work of an unfinished scan in this folder.\n")
            self._lock = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock:
            self._executors.ray.close()
            if error is None:
                self._remove_work()

    def _remove_work(self) -> None:
        self.work.clear()
        if self.work.folder.is_local:
            with suppress(OSError):
                Path(self.work.folder.path).rmdir()

    def run(self, doing: str, task: Task[_Unit, pa.RecordBatch], units: Sequence[_Unit]) -> Iterator[pa.RecordBatch]:
        """Do the units that are not finished yet. Then return an iterator over the outcomes of all, in their order."""
        self._stages += 1
        names = [f"{self._stages} {unit.number}" for unit in units]
        stored = self.work.folder.files()

        def is_finished(name: str) -> bool:
            return self.work.file(name).path in stored and self.work.load(name) is not None

        finished = for_each(is_finished, names, [self.work.folder])
        self.resumed_units += sum(finished)
        if remaining := [unit for unit, is_done in zip(units, finished, strict=True) if not is_done]:
            self._executors.run(doing, _SavingTask(task, self.work, self._stages), remaining, last=False)
        return self._load_all(names)

    def reread(self, units: Sequence[NumberedUnit]) -> Iterator[pa.RecordBatch]:
        """Return another iterator over the outcomes of the last task."""
        return self._load_all([f"{self._stages} {unit.number}" for unit in units])

    def _load_all(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        step = 1 if self.work.folder.is_local else _READ_AHEAD
        for start in range(0, len(names), step):
            for outcome in for_each(self.work.load, names[start : start + step], [self.work.folder]):
                if outcome is None:
                    raise StorageError(
                        f"A file in {self.work.folder} was removed or changed. "
                        "Check that no other job writes the same drop list, then run again."
                    )
                yield outcome
