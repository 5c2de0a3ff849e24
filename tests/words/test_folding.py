"""Ids fold to the same words whichever tokenizer made them."""

import functools
import random

import numpy as np
import pytest

from shardsmith.core.batch import as_binary, flatten
from shardsmith.storage import Location
from shardsmith.tokenizer.encoder import open_backend
from shardsmith.tokenizer.files.fetching import read_folder
from shardsmith.words.characters import fold_characters
from shardsmith.words.folding import Folder, Style
from shardsmith.words.layout import LONGEST_CHARACTER
from tests.support import MATERIAL

TEXT = "Don’t PANIC:  the ﬁrst Café\tsold 1,250 Straße-maps (Ελλάς)!"


@functools.cache
def backend_of(name):
    return open_backend(read_folder(Location.of(str(MATERIAL / name))), [])


def fold(texts, style, name=None):
    backend = name and backend_of(name)
    ids = backend.encode(texts) if backend else [np.frombuffer(text.encode(), np.uint8) for text in texts]
    return [
        " ".join(each.decode().split()) for each in as_binary(*Folder(backend, style).fold(*flatten(ids))).to_pylist()
    ]


@pytest.mark.parametrize("name", [None, "gpt2", "mistral", "bert"])
def test_each_family_of_tokenizers_folds_alike(name):
    assert fold([TEXT, ""], Style.LETTERS, name) == ["dontpanicthefirstcafesold1250strassemapsελλασ", ""]
    assert fold([TEXT], Style.WORDS, name) == ["don t panic the first cafe sold 1 250 strasse maps ελλασ"]


@pytest.mark.parametrize("name", [None, "gpt2", "mistral"])
def test_signs_stay_in_their_words_and_characters_may_span_ids(name):
    assert fold(["X+=1; É 東京𠮷。🙂ﷺ"], Style.SPACED_WORDS, name) == ["x+=1; e\u0301 東 京 𠮷 。🙂صلى الله عليه وسلم"]
    assert fold(["東京、𠮷。Ｘ１ ıİ"], Style.LETTERS, name) == ["東京𠮷x1ii"]


def test_special_tokens_part_words_and_foreign_ids_spell_nothing():
    text, _ = Folder(backend_of("gpt2"), Style.WORDS).fold(np.array([64, 50256, 65, 99999, -1, 66]), np.array([0, 6]))
    assert text.tobytes() == b"a bc"


@pytest.mark.parametrize("style", Style)
def test_no_character_outgrows_the_spare_room(style):
    assert np.diff(fold_characters(style)[1]).max() <= LONGEST_CHARACTER


def test_words_have_equal_hashes_exactly_if_they_are_equal():
    generator = random.Random(0)
    words = ["".join(generator.choices("ab", k=size))[-2:].rjust(size, "a") for size in range(1, 27) for _ in range(6)]
    texts = [
        "".join(generator.choice([" ", "", ", ", " " * 9]) + word for word in generator.choices(words, k=count))
        for count in generator.choices(range(8), k=400)
    ]
    ids = flatten([np.frombuffer(text.encode(), np.uint8) for text in texts])
    hashes, offsets = Folder(None, Style.WORDS).hash_words(*ids)
    expected = [text.replace(",", "").split() for text in texts]
    assert np.diff(offsets).tolist() == list(map(len, expected))
    flat = [word for each in expected for word in each]
    assert len(set(zip(flat, hashes.tolist(), strict=True))) == len(set(flat)) == len(set(hashes.tolist()))
