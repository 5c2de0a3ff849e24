"""A pipeline is a source of rows and a list of steps. A task runs it on each unit, and hands the result to a sink."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import ClassVar

from shardsmith.build.source import Chunk, Processed, Source
from shardsmith.build.units import Unit
from shardsmith.chat.spec import Chat
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.executors.task import SERIAL, Outcome, Task, Worker
from shardsmith.steps import Step
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.kernels.library import one_thread


@dataclass(frozen=True)
class Pipeline:
    """A source of batches, and the steps that are applied to each batch."""

    source: Source
    steps: Callable[[Unit], list[Step]]
    """Gives the steps for a unit, which depend on whether it holds text, conversations or token rows."""
    encoder: Encoder
    """The tokenizer whose ids come out."""
    recipe: Recipe
    chat: Chat | None = None
    """The template that renders conversations. It is set only once an input is known to hold some."""

    def run(self, unit: Unit, ledger: Ledger, worker: Worker = SERIAL) -> Iterator[Processed]:
        """Send each chunk of a unit through the steps. The results, and their entries in the ledger, come in order."""

        def process(chunk: Chunk) -> tuple[Processed, Ledger]:
            own = Ledger()
            return chunk.process(self.steps(chunk.unit), own), own

        reported, size = 0, unit.size
        for processed, own in worker.map(process, self.source.chunks(unit, ledger)):
            ledger.take_over(own)
            yield processed
            position = int(processed.share * size)
            worker.advance(position - reported, len(processed.documents.ids))
            reported = position
        worker.advance(size - reported, 0)


class PipelineTask(Task[Unit, Outcome]):
    """A task that runs a pipeline on each unit. What it does with the documents makes it the pipeline's sink."""

    rejects_poison_rows: ClassVar[bool] = False

    def limit_threads(self) -> AbstractContextManager[None]:
        return one_thread

    def can_reject_rows(self, unit: Unit) -> bool:
        return self.rejects_poison_rows

    def reject_row(self, unit: Unit, row: int, cause: str) -> Unit:
        return replace(unit, poison_rows=(*unit.poison_rows, (row, cause)))
