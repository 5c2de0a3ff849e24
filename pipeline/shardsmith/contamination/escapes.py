"""Spell items as JSON and HTML do. Their escapes, such as `\\n` and `&quot;`, put letters in place of punctuation."""

import html
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.contamination.letters import ItemLetters
from shardsmith.core.batch import Offsets, as_binary, raw_bytes
from shardsmith.words.folding import Folder

_STEP_ITEMS = 4096
_SPELLINGS = (
    json.dumps,
    json.JSONEncoder(ensure_ascii=False).encode,
    lambda text: html.escape(text).replace("\n", "<br>"),
)


def join_spellings(texts: pa.ChunkedArray, letters: pa.Array, rows: Offsets, folder: Folder) -> ItemLetters:
    """Join the letters of the items, each followed by those of its escaped spellings that have other letters."""
    parts, numbers = [letters], [np.arange(len(letters))]
    for start in range(0, len(letters), _STEP_ITEMS):
        plain, known = texts.slice(start, _STEP_ITEMS).to_pylist(), [letters.slice(start, _STEP_ITEMS)]
        for spell in _SPELLINGS:
            spelled = as_binary(*folder.fold(*raw_bytes(pa.array(map(spell, plain), pa.large_string()))))
            is_new = np.logical_and.reduce([np.asarray(pc.not_equal(spelled, each)) for each in known])
            known.append(spelled)
            parts.append(spelled.filter(is_new))
            numbers.append(start + np.flatnonzero(is_new))
    originals = np.concatenate(numbers)
    order = originals.argsort(kind="stable")
    return ItemLetters.join(pa.concat_arrays(parts).take(order), rows[originals[order]], originals[order])
