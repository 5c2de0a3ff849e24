"""The compiled loops stay inside their arrays, and find just the runs that a plain search finds."""

import importlib
import random

import numba
import numpy as np
import pyarrow as pa
import pytest

from shardsmith.contamination import index
from shardsmith.contamination.letters import ItemLetters
from shardsmith.core.batch import flatten
from shardsmith.words import machine_code
from shardsmith.words.folding import Folder, Style


def on_arrays(loop):
    compiled = numba.njit(loop)
    return lambda *values: compiled(*map(as_parameter, values))


def as_parameter(value):
    if not isinstance(value, np.ndarray):
        return int(value)
    return value.reshape(-1) if value.flags.writeable else value.flatten()


@pytest.fixture(scope="module", autouse=True)
def checked_loops():
    """Use the same loops, compiled for arrays and with every index checked."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
        numba.core.config.reload_config()
        for module in "shardsmith.words.loops", "shardsmith.contamination.loops":
            loops = {loop.__name__: on_arrays(loop) for loop in importlib.import_module(module).LOOPS}
            monkeypatch.setitem(machine_code._loaded, module, loops)
        monkeypatch.setattr(index, "_USUAL_RUNS", 1)
        yield
    numba.core.config.reload_config()


def as_ids(texts):
    return flatten([np.frombuffer(text, np.uint8) for text in texts])


def test_any_bytes_can_be_folded_and_hashed():
    seeded, folder = random.Random(0), Folder(None, Style.WORDS)
    fragments = [b"a", b" ", b"word" * 4, b"\xc3", b"\xe4\xb8", b"\x80", b"\xff", b"\xf7\xbf\xbf\xbf", "ﷺ𠮷".encode()]
    for _ in range(300):
        texts = [b"".join(seeded.choices(fragments, k=seeded.randrange(6))) for _ in range(seeded.randrange(1, 4))]
        text, bounds = folder.fold(*as_ids(texts))
        words = [len(each.tobytes().split()) for each in np.split(text, bounds[1:-1])]
        assert np.diff(folder.hash_words(*as_ids(texts))[1]).tolist() == words


@pytest.mark.parametrize("seed", range(20))
def test_every_whole_item_is_found_and_every_run_is_true(seed):
    seeded = random.Random(seed)
    parts = [bytes(seeded.choices(b"ab", k=seeded.randrange(1, 40))) for _ in range(5)] + [b"a" * 30]

    def make(count):
        return b"".join(seeded.choices(parts, k=count))

    items = list(dict.fromkeys(make(seeded.randrange(5)).ljust(31, b"c") for _ in range(seeded.randrange(1, 30))))
    texts = [make(seeded.randrange(3)) + seeded.choice([b"", *items]) + make(seeded.randrange(3)) for _ in range(30)]
    letters = ItemLetters.join(pa.array(items, pa.large_binary()), np.arange(len(items)), np.arange(len(items)))
    ids, bounds = as_ids(texts)
    whole = set()
    for document, item, start, at, length in index.Index(letters, 40).find_runs(ids.astype(np.uint8), bounds).tolist():
        assert texts[document][start : start + length] == items[item][at - letters.starts[item] :][:length]
        if length == len(items[item]):
            whole.add((document, item))
    assert whole == {(d, i) for d, text in enumerate(texts) for i, item in enumerate(items) if item in text}
