"""Peer: a batched `datasets.map` over text, one process for each core. It checks nothing.

python -m benchmarks.peers.datasets_text CORPUS OUTPUT TOKENIZER_JSON EOS

It calls the same `tokenizers` as shardsmith, because transformers would bring a far slower release. Ids stay in
NumPy, as the documentation of `datasets` advises, and the map's own Arrow files are the output.
"""

import functools
import os
import sys
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import tokenizers


@functools.cache
def compiled(path: str) -> Any:
    tokenizers.set_max_threads(1)
    return tokenizers.Tokenizer.from_file(path).compile()


def encode(texts: list[str], tokenizer: str, eos: int) -> dict[str, Any]:
    encodings = compiled(tokenizer).encode_batch(texts, encode_special_tokens=True)
    return {
        "input_ids": [np.concatenate([np.from_dlpack(each.ids_dlpack), [eos]], dtype=np.int32) for each in encodings]
    }


def main(corpus: str, output: str, tokenizer: str, eos: str) -> None:
    cores = len(os.sched_getaffinity(0))
    paths = sorted(map(str, Path(corpus).rglob("*.parquet")))
    rows = datasets.Dataset.from_parquet(paths, cache_dir=f"{output}/cache", num_proc=cores)
    rows.map(
        encode,
        input_columns="text",
        fn_kwargs={"tokenizer": tokenizer, "eos": int(eos)},
        batched=True,
        num_proc=cores,
        remove_columns="text",
        cache_file_name=f"{output}/tokens.arrow",
        new_fingerprint="tokens",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
