"""Peer: read, encode with sentencepiece on every core and write Megatron's format, checking nothing.

python -m benchmarks.peers.sentencepiece_encode CORPUS OUTPUT MODEL

Each thread takes whole files, so that reading and writing overlap with encoding. The library releases the GIL and
returns NumPy arrays, so no id becomes a Python object.
"""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece

from benchmarks.harness.megatron_index import write_index


def main(corpus: Path, output: Path, model: str) -> None:
    processor = sentencepiece.SentencePieceProcessor(model_file=model, add_bos=True, add_eos=True, num_threads=1)
    dtype = "uint16" if len(processor) <= 1 << 16 else "int32"

    def tokenize(number: int, path: Path) -> None:
        lengths = []
        with (output / f"{number}.bin").open("wb") as file:
            for batch in pq.ParquetFile(path).iter_batches(512, columns=["text"], use_threads=False):
                ids = processor.encode(batch["text"].cast(pa.large_binary()).to_pylist(), return_type="numpy")
                file.write(np.concatenate(ids, dtype=dtype, casting="unsafe").data)
                lengths += map(len, ids)
        write_index(output / f"{number}.idx", np.array(lengths), dtype)

    output.mkdir()
    # The largest files go first, so that the threads end together.
    paths = sorted(corpus.rglob("*.parquet"), key=lambda path: -path.stat().st_size)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(tokenize, itertools.count(), paths))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
