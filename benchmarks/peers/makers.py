"""Oracle: encode with the library of a tokenizer's makers, adding the BOS and EOS that this library names.

PYTHONPATH=.cache/makers .venv-oracle/bin/python -m benchmarks.peers.makers LIBRARY TOKENIZER [PARQUET DIGESTS]...

This writes a 64-bit digest of each document's ids. The tests use the same loaders.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import xxhash

Encode = Callable[[str], list[int]]


def load_sentencepiece(file: Path) -> Encode:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_file=str(file))
    return lambda text: processor.encode(text, add_bos=processor.bos_id() >= 0, add_eos=True)


def load_llama3(file: Path) -> Encode:
    from llama_models.llama3.tokenizer import Tokenizer

    tokenizer = Tokenizer(file)
    return lambda text: tokenizer.encode(text, bos=True, eos=True)


def load_llama4(file: Path) -> Encode:
    from llama_models.llama4.tokenizer import Tokenizer

    tokenizer = Tokenizer(file)
    return lambda text: tokenizer.encode(text, bos=True, eos=True)


def load_tekken(file: Path) -> Encode:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenizer = Tekkenizer.from_file(file)
    return lambda text: tokenizer.encode(text, bos=True, eos=True)


def load_gpt2(file: Path) -> Encode:
    from transformers import GPT2Tokenizer

    tokenizer = GPT2Tokenizer.from_pretrained(file.parent, split_special_tokens=True)
    backend, eos = tokenizer.backend_tokenizer, tokenizer.eos_token_id
    # This is the call that transformers makes, without the offsets, which take a third of its time.
    return lambda text: [*backend.encode_batch_fast([text])[0].ids, eos]


LOADERS = {
    "sentencepiece": load_sentencepiece,
    "llama3": load_llama3,
    "llama4": load_llama4,
    "tekken": load_tekken,
    "gpt2": load_gpt2,
}


def main(library: str, tokenizer: str, *paths: str) -> None:
    encode = LOADERS[library](Path(tokenizer))
    for source, target in zip(paths[::2], paths[1::2], strict=True):
        texts = pq.read_table(source, columns=["text"])["text"].to_pylist()
        digests = [xxhash.xxh3_64_intdigest(np.array(encode(text), "<u4").tobytes()) for text in texts]
        unfinished = Path(f"{target}.unfinished")
        np.array(digests, "<u8").tofile(unfinished)
        unfinished.rename(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
