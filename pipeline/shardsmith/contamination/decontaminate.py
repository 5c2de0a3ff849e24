"""The command: read the items, scan the outputs, and turn the hits into a drop list and the share that leaked."""

import time
from collections.abc import Iterator

import numpy as np

from shardsmith.config.commands import DecontaminateConfig
from shardsmith.contamination.entries import Entries
from shardsmith.contamination.items import Benchmark, Items, read_items
from shardsmith.contamination.letters import LETTERS_PER_WORD
from shardsmith.contamination.scan import ScanTask, count_cut_rows
from shardsmith.core.batch import Flags
from shardsmith.core.digests import digest
from shardsmith.core.errors import some_of
from shardsmith.core.results import Decontamination, Leak
from shardsmith.dataset.drop_list import write_drop_list
from shardsmith.scanning.checkpoints import Checkpoints
from shardsmith.scanning.corpus import open_corpus

_WORK_VERSION = 1
"""Raise this with any change to what the scan saves, so that a rerun does not build on the work of the older code."""
_QUOTED_CHARACTERS = 60


def decontaminate(config: DecontaminateConfig) -> Decontamination:
    started = time.monotonic()
    corpus = open_corpus(config, "decontaminate")
    items = read_items(config, corpus.target)
    letters = items.letters
    task = ScanTask(letters, LETTERS_PER_WORD * config.min_words, [output.folder for output in corpus.outputs])
    depends_on = {"items": digest(letters.letters.tobytes() + letters.rows.tobytes()), "min_words": config.min_words}
    settings = {"against": config.against, "against_column": config.against_column, "min_words": config.min_words}
    with Checkpoints(config, corpus, depends_on | {"version": _WORK_VERSION}) as checkpoints:
        entries = Entries(items, checkpoints.run("Scanning", task, corpus.units))
        cut_rows = sum(map(count_cut_rows, checkpoints.reread(corpus.units)))
        # The first pass has found the excerpts that are common. This one only reads the saved hits again.
        tables = entries.make(checkpoints.reread(corpus.units))
        count = write_drop_list(corpus.target, tables, corpus.outputs, "decontaminate", settings)
    return Decontamination(
        output=str(corpus.target),
        inputs=[str(output.folder) for output in corpus.outputs],
        documents=corpus.documents,
        tokens=corpus.tokens,
        dropped=entries.documents,
        dropped_tokens=entries.tokens,
        entries=count,
        benchmarks=list(_measure_leaks(items, entries.is_leaked, entries.documents_of_benchmark.tolist())),
        ignored_files=items.ignored_files,
        executor=checkpoints.executor,
        resumed_units=checkpoints.resumed_units,
        notes=[*_note_unchecked(items.benchmarks), *_note_common(entries), *_note_cut(cut_rows)],
        seconds=time.monotonic() - started,
    )


def _measure_leaks(items: Items, is_leaked: Flags, documents: list[int]) -> Iterator[Leak]:
    first = 0
    for benchmark, own_documents in zip(items.benchmarks, documents, strict=True):
        fields = items.fields.slice(first, len(benchmark.fields))
        first += len(fields)
        rows, numbers = fields["row"].to_numpy(), fields["item"].to_numpy()
        leaked_rows = len(np.unique(rows[is_leaked[numbers]]))
        yield Leak(
            path=benchmark.path,
            rows=benchmark.rows,
            checked_rows=len(np.unique(rows)),
            leaked_rows=leaked_rows,
            share=leaked_rows / max(benchmark.rows, 1),
            fields=fields["field"].unique().to_pylist(),
            items=len(np.unique(numbers)),
            leaked_items=int(is_leaked[np.unique(numbers)].sum()),
            documents=own_documents,
        )


def _note_unchecked(benchmarks: list[Benchmark]) -> Iterator[str]:
    if empty := [each.path for each in benchmarks if not len(each.fields)]:
        yield f"{len(empty):,} evaluation file(s) yield no item and were not checked: {some_of(empty, 3)}."
    if stock := list(dict.fromkeys(text for each in benchmarks for text in each.stock_texts)):
        yield f"{len(stock):,} text(s) recur in too many rows to be items, such as {_quote(stock[0])}."


def _note_common(entries: Entries) -> Iterator[str]:
    if entries.common_excerpts:
        yield (
            f"{entries.common_excerpts:,} excerpt(s) were passed over, because many documents hold the same passage "
            f"without the rest of its item, such as {_quote(entries.common_example)}."
        )


def _note_cut(cut_rows: int) -> Iterator[str]:
    if cut_rows:
        yield (
            f"{cut_rows:,} document(s) are only parts of longer texts, and an item that lies across a cut may be "
            "missed. If `repair` was given an output of `run`, search that output too."
        )


def _quote(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}…")
