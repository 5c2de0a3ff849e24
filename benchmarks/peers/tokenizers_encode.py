"""Peer: the `tokenizers` library on its own, on every core.

python -m benchmarks.peers.tokenizers_encode CORPUS OUTPUT TOKENIZER_JSON

It prints the seconds spent in `encode_batch` alone. The ids are written, with no frame, only to be compared.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import tokenizers

from benchmarks.harness import corpora
from benchmarks.harness.megatron_index import write_index


def main(corpus: str, output: str, tokenizer: str) -> None:
    compiled = tokenizers.Tokenizer.from_file(tokenizer).compile()
    Path(output).mkdir()
    seconds = 0.0
    for number, path in enumerate(corpora.files(Path(corpus))):
        texts = pq.read_table(path, columns=["text"])["text"].to_pylist()
        started = time.perf_counter()
        encodings = compiled.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        seconds += time.perf_counter() - started
        ids = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        np.concatenate(ids, dtype=np.int32).tofile(Path(output, f"{number}.bin"))
        write_index(Path(output, f"{number}.idx"), np.array(list(map(len, ids))))
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
