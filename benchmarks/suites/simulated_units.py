"""A real driver on Ray whose units are simulated: each actor writes a record and empty files of the right size.

Prints the peak memory and CPU time of the driver's two processes as JSON. `operations.py` calls it.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from shardsmith.build.file_job import FileJob
from shardsmith.build.inputs import list_sources
from shardsmith.build.sink import WriteTask
from shardsmith.build.source import Source
from shardsmith.build.text_pipeline import text_pipeline
from shardsmith.build.units import Unit
from shardsmith.config.commands import RunConfig
from shardsmith.core.digests import digest
from shardsmith.core.process import libraries, tune_process
from shardsmith.core.results import Counts
from shardsmith.dataset.schema import FORMAT_VERSION, Record, Shard, StoredFile, file_name
from shardsmith.dataset.serialization import as_json
from shardsmith.executors.selection import Executors
from shardsmith.executors.task import Worker
from shardsmith.sources.columns import Columns
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part
from shardsmith.sources.reading import Layout
from shardsmith.storage import Location

UNITS_IN_A_FILE = 16
_ROWS, _TOKENS = 7_000, 7_500_000


class Planned(Source):
    def units(self, file: InputFile) -> list[Unit]:
        layout = Layout("parquet", Columns("text", "id"), digest(file.source.encode())[:16])
        parts = (
            Part(
                12_000_000 + hash((file.source, index)) % 100_000, index * _ROWS, _ROWS, range(7 * index, 7 * index + 7)
            )
            for index in range(UNITS_IN_A_FILE)
        )
        return [Unit(file, layout, part, index, UNITS_IN_A_FILE) for index, part in enumerate(parts)]


class Pretended(WriteTask):
    def _file(self, unit: Unit, folder: str) -> dict:
        content = digest(f"{folder}{unit.file.source}{unit.index}".encode())
        path, size = file_name(folder, unit.file.source, unit.part.first_row, content, ".parquet"), unit.part.size
        with Path(self.output.path, path).open("wb") as file:
            file.truncate(size)
        return {"path": path, "bytes": size, "checksum": f"xxh3-128:{content}"}

    def process(self, unit: Unit, worker: Worker) -> Record:
        # Half of the units have a reject.
        kept = _ROWS - unit.index % 2
        counts = Counts(rows=_ROWS, kept=kept, rejected=_ROWS - kept, tokens=_TOKENS, trained_tokens=_TOKENS)
        counts.text_bytes, counts.repairs, counts.rejects = 32 << 20, {"eos_appended": kept}, {"empty": _ROWS - kept}
        counts.rejects = {reason: count for reason, count in counts.rejects.items() if count}
        record = Record(
            format_version=FORMAT_VERSION,
            recipe=self.spec.recipe.digest(),
            source=unit.file.source,
            fingerprint=unit.file.fingerprint,
            tail=unit.layout.tail,
            part=unit.index,
            parts=unit.of,
            first_row=unit.part.first_row,
            input_format="parquet",
            text_column="text",
            has_id=True,
            masked=False,
            chat=None,
            retokenized=0,
            needs_source=0,
            libraries=libraries(),
            counts=counts,
            length_histogram=[0, 0, 0, 2, 30, 200, 700, 1400, 1900, 1500, 800, 300, 120, 40, 8],
            shards=[Shard(**self._file(unit, "shards"), documents=kept, sequences=kept, tokens=_TOKENS, side_files=[])],
            rejects=[StoredFile(**self._file(unit, "rejects")) for _ in range(counts.rejected)],
            repairs=[],
        )
        Path(self.output.path, record.path).write_bytes(as_json(record))
        worker.advance(unit.part.size, _TOKENS)
        return record


class Simulation(FileJob):
    def make_task(self, spec):
        return Pretended(self.pipeline, self.writer.folder, spec)


def main(inputs: str, output: str, tokenizer: str) -> None:
    tune_process()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    peak, child_seconds, me = 0, 0.0, psutil.Process()

    def watch() -> None:
        nonlocal peak, child_seconds
        while True:
            with suppress(psutil.Error):
                children = me.children()
                peak = max(peak, sum(process.memory_info().rss for process in (me, *children)))
                child_seconds = max([child_seconds, *(sum(child.cpu_times()[:2]) for child in children)])
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    config = RunConfig(inputs, output, tokenizer, executor="ray")
    folder, real = Location.of(output), text_pipeline(config)

    for name in "shards", "rejects", "records":
        Path(output, name).mkdir(parents=True, exist_ok=True)
    pipeline, (files, _) = replace(real, source=Planned(real.source.options)), list_sources(config, folder, False)
    executors = Executors(config, config.inputs, config.output)
    result = Simulation(config, pipeline, files, executors, time.monotonic(), "Simulating").run()
    own = time.thread_time()
    report = {"peak": peak, "cpu": own, "ray_cpu": child_seconds, "written": result.shards_written}
    print(json.dumps(report | {"skipped": result.shards_skipped, "complete": result.complete}))


if __name__ == "__main__":
    # Actors must find the classes under a name that they can import.
    from benchmarks.suites import simulated_units

    simulated_units.main(*sys.argv[1:])
