"""The compiled loops stay inside their arrays on any bytes, and prove only ids that spell their text."""

import random
from dataclasses import replace

import numba
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsmith
from shardsmith.core.batch import flatten
from shardsmith.tokenizer.kernels import native, word_cache, word_table
from shardsmith.tokenizer.kernels.compiled.compiler import LOOPS
from shardsmith.tokenizer.kernels.compiled.layout import SPELLS_TEXT, UNPROVEN
from shardsmith.tokenizer.vocabulary import Vocabulary
from tests.support import MATERIAL
from tests.support.word_cache import Cached

BYTES = {byte: bytes([byte]) for byte in range(256)}
FRAGMENTS = [
    b" ",
    b"\n",
    b"a",
    b"(",
    b"1",
    b"word",
    b"x" * 20,
    b"y" * 300,
    b"\xc3",
    b"\xe4\xb8",
    b"\xf4",
    b"\x80",
    b"\xff",
]


@pytest.fixture(scope="module")
def checked_loops():
    """The same loops, compiled for arrays and with every index checked."""

    def on_arrays(loop):
        compiled = numba.njit(loop)

        def call(*arguments):
            return compiled(*map(as_parameter, arguments))

        return call

    def as_parameter(value):
        if not isinstance(value, np.ndarray):
            return int(value)
        return value.reshape(-1) if value.flags.writeable else value.reshape(-1).copy()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
        numba.core.config.reload_config()
        # Each buffer then has just the size that the loops ask for, and the table is often full.
        monkeypatch.setattr(word_cache, "_KEPT_BYTES", -1)
        monkeypatch.setattr(word_table, "_SLOTS", 256)
        yield {loop.__name__: on_arrays(loop) for loop in LOOPS}


def rule_of(name):
    return Cached((MATERIAL / name / "tokenizer.json").read_bytes()).backend.cut_rule


def column_of(texts):
    return pa.array(texts, pa.large_binary()).view(pa.large_string())


def random_texts(seeded):
    def text():
        if seeded.random() < 0.3:
            return seeded.randbytes(seeded.choice([0, 1, 7, 16, 2047, 2048, 2049, 5000]))
        if seeded.random() < 0.2:
            return seeded.choice([b"a1", b"\xe4\xb8\xad", b" "]) * seeded.randrange(2400)
        return b"".join(seeded.choices([*FRAGMENTS, "é中😀".encode()], k=seeded.randrange(60)))

    return [text() for _ in range(seeded.randrange(5))]


def byte_library(prefix):
    """Return a library that has an id for each byte, and so takes any bytes."""

    def encode(column):
        texts = column.view(pa.large_binary()).to_pylist()
        return flatten([np.frombuffer(prefix + text if text else b"", np.uint8) for text in texts])

    return encode


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prefix"), [("gpt2", b""), ("deepseek", b""), ("mistral", b" ")])
def test_any_bytes_stay_in_bounds_and_come_back(checked_loops, name, prefix):
    seeded, library = random.Random(0), byte_library(prefix)
    cache = word_cache.WordCache(library, rule_of(name), Vocabulary(BYTES), [], checked_loops)
    for _ in range(300):
        column = column_of(random_texts(seeded))
        (encoded, _), (ids, offsets) = cache.encode(column), library(column)
        assert (encoded.ids.tolist(), encoded.offsets.tolist()) == (ids.tolist(), offsets.tolist())
        assert UNPROVEN not in encoded.proofs


@pytest.mark.slow
def test_any_rule_and_any_answer_of_the_library_stay_in_bounds(checked_loops):
    seeded, generator, rule = random.Random(1), np.random.default_rng(1), rule_of("gpt2")
    vocabulary = Vocabulary(BYTES | {256: b"", 257: b" a", 258: b"word", 259: b"x" * 20})

    def library(column):
        ids, offsets = byte_library(b"")(column)
        ids[generator.random(len(ids)) < 0.01] = seeded.choice([-1, 256, 257, 258, 259, 260, 1 << 30])
        return ids, offsets

    finished = 0
    for _ in range(200):
        pairs = generator.integers(0, 32, (256, 256), np.uint8)
        wild = replace(rule, pairs=pairs, adds_space=seeded.random() < 0.5)
        cache = word_cache.WordCache(library, wild, vocabulary, [], checked_loops)
        try:
            cache.encode(column_of(random_texts(seeded)))
            finished += 1
        except shardsmith.ConfigError:
            pass
    assert finished > 50


@pytest.mark.slow
def test_the_bounds_checks_are_on(checked_loops):
    ids, starts = np.zeros(1, np.int32), np.array([0, 1])
    with pytest.raises(IndexError):
        checked_loops["join_pieces"](ids, 1, np.zeros(17, np.uint8), starts, np.zeros(15, np.uint8))
    with pytest.raises(IndexError):
        checked_loops["measure_pieces"](ids, np.array([0, 2]), 1, starts, 1, np.zeros(2, np.int64))


@pytest.mark.parametrize("way", ["off", "always", pytest.param("checked", marks=pytest.mark.slow)])
def test_decoding_is_joining(request, monkeypatch, way):
    if way == "checked":
        loops = request.getfixturevalue("checked_loops")
        monkeypatch.setattr(native.loader, "request", lambda work: loops)
    else:
        monkeypatch.setenv("SHARDSMITH_WORD_CACHE", way)

    @given(st.lists(st.binary(max_size=70), min_size=6, max_size=6), st.lists(st.lists(st.integers(0, 5))))
    def check(pieces, lists):
        decoded = Vocabulary(dict(enumerate(pieces))).decode_bytes(*flatten([np.array(ids, int) for ids in lists]))
        assert decoded.to_pylist() == [b"".join(pieces[id] for id in ids) for ids in lists]

    check()
    for id in -1, 256:
        with pytest.raises(IndexError):
            Vocabulary(BYTES).decode_bytes(np.array([id]), np.array([0, 1]))


@pytest.fixture
def loops(monkeypatch):
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "always")
    return native.loader.request(0)


def test_ids_are_proven_for_their_own_text_and_for_no_other(loops):
    rule = rule_of("gpt2")
    for size in range(1, 42):
        piece = bytes(range(65, 65 + size)).translate(bytes.maketrans(b"[\\]^_`", b"uvwxyz"))
        others = {piece[:-1], piece + b"z", *(piece[:at] + b"q" + piece[at + 1 :] for at in range(size))} - {b""}
        cache = word_cache.WordCache(
            lambda column: flatten([np.array([0])] * len(column)), rule, Vocabulary({0: piece}), [], loops
        )
        proofs = [cache.encode(column_of([text]))[0].proofs[0] for text in (piece, *others, piece)]
        assert proofs == [SPELLS_TEXT, *[UNPROVEN] * len(others), SPELLS_TEXT]


def test_words_that_differ_in_one_byte_never_share_an_entry(loops):
    cache = word_cache.WordCache(byte_library(b""), rule_of("gpt2"), Vocabulary(BYTES), [], loops)
    sizes = [*range(1, 42), 255, 256, 257, 300]
    words = [
        bytes([fill] * at + [odd] + [fill] * (size - at - 1))
        for fill, odd in (b"ab", b"\0\1")
        for size in sizes
        for at in range(size)
    ]
    for _ in range(2):
        assert cache.encode(column_of(words))[0].ids.tolist() == list(b"".join(words))
