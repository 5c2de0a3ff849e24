"""Input for shards of many megabytes, whose ids are known without a tokenizer."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tests.support import GPT2, GPT2_EOS, gpt2_words, write


def write_words(path, documents, length=1000, seed=0, **options):
    """Write documents of random words. Return their GPT-2 ids, a row of `length` for each, with the EOS."""
    vocabulary = json.loads((GPT2 / "tokenizer.json").read_text())["model"]["vocab"]
    texts = {id: piece.replace("Ġ", " ") for piece, id in vocabulary.items()}
    words = np.array(gpt2_words()[:200])
    chosen = np.random.default_rng(seed).integers(len(words), size=(documents, length - 1))
    spelled = pa.array([texts[id] for id in words]).take(chosen.ravel())
    rows = pa.ListArray.from_arrays(np.arange(documents + 1) * (length - 1), spelled)
    write(path, pc.binary_join(rows, ""), **options)
    return np.column_stack([words[chosen], np.full(documents, GPT2_EOS)])
