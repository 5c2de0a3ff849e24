"""Calls of the API that overlap in threads leave the caller's process as they found it."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import tokenizers

import shardsmith
from shardsmith.build import sink
from tests.support import GPT2, write


def test_the_call_that_ends_last_restores_the_thread_setting(tmp_path, monkeypatch):
    started = {name: threading.Event() for name in "ab"}
    may_end = {name: threading.Event() for name in "ab"}
    drain = sink.drain

    def waiting(flow, unit, *others):
        started[unit.file.source[0]].set()
        assert may_end[unit.file.source[0]].wait(60)
        return drain(flow, unit, *others)

    monkeypatch.setattr(sink, "drain", waiting)
    before = tokenizers.get_max_threads()
    tokenizers.set_max_threads(3)
    try:
        with ThreadPoolExecutor(2) as pool:
            runs = {}
            for name in "ab":
                runs[name] = pool.submit(
                    shardsmith.run, write(tmp_path / f"{name}.parquet", [name]), tmp_path / name, GPT2
                )
                assert started[name].wait(60)
            seen = []
            for name in "ab":
                may_end[name].set()
                runs[name].result()
                seen.append(tokenizers.get_max_threads())
        assert seen == [1, 3]
    finally:
        tokenizers.set_max_threads(before)


def test_reports_restore_the_plotting_style_and_the_warning_filters(run_on, out, tmp_path):
    run_on(["a", "b c"])
    shardsmith.report(out, tmp_path / "first.html")
    with matplotlib.rc_context({"font.size": 33}):
        before = dict(matplotlib.rcParams.copy()), list(warnings.filters)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: shardsmith.report(out, tmp_path / f"{number}.html"), range(4)))
        assert (dict(matplotlib.rcParams.copy()), warnings.filters) == before
