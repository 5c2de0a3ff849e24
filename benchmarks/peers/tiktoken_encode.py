"""Peer: read, encode with tiktoken and write Parquet, checking nothing.

python -m benchmarks.peers.tiktoken_encode CORPUS OUTPUT ENCODING

It prints the seconds spent on encoding alone.
"""

import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tiktoken

if __name__ == "__main__":
    corpus, output = map(Path, sys.argv[1:3])
    encoding = tiktoken.get_encoding(sys.argv[3])
    output.mkdir()
    seconds = 0.0
    for number, path in enumerate(sorted(corpus.rglob("*.parquet"))):
        texts = pq.read_table(path)["text"].to_pylist()
        started = time.perf_counter()
        ids = [encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]
        seconds += time.perf_counter() - started
        pq.write_table(pa.table({"input_ids": ids}), output / f"{number}.parquet")
    print(seconds)
