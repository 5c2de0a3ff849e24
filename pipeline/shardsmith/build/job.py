"""The one routine by which every command writes an output: plan, execute, commit."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager

from shardsmith.dataset.catalog import explain_scratch_errors
from shardsmith.dataset.schema import Manifest, Record
from shardsmith.dataset.writer import DatasetWriter

_log = logging.getLogger(__name__)


class Job(ABC):
    """What a command supplies to `run_job`."""

    writer: DatasetWriter
    tokenizer_files: dict[str, bytes]
    records: Iterable[Record]
    """The records of the finished units, in the order of the manifest."""

    @abstractmethod
    def plan(self) -> bool:
        """Find the finished units, and refuse what can be refused early. Return whether any work is left."""

    def claim(self) -> AbstractContextManager[None]:
        """Bind the output to the recipe, and hold it until the commit is over."""
        return self.writer.claimed(self.tokenizer_files, self.records)

    @abstractmethod
    def execute(self) -> None:
        """Do the work that is left, and add its records."""

    @abstractmethod
    def accept(self) -> None:
        """Raise unless the records may become the output."""

    @abstractmethod
    def manifest(self) -> Manifest: ...


@explain_scratch_errors()
def run_job(job: Job) -> None:
    has_work = job.plan()
    if not has_work:
        job.accept()
        if job.writer.is_committed(job.manifest(), job.records, job.tokenizer_files):
            _log.debug("%s is up to date", job.writer.folder)
            return
    with job.claim():
        if has_work:
            _log.debug("Writing shards to %s", job.writer.folder)
            job.execute()
            job.accept()
        job.writer.commit(job.manifest(), job.records)
    _log.debug("Committed %s", job.writer.folder)
