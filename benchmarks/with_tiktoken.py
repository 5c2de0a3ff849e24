"""Peer: print the seconds that tiktoken spends on encoding alone. with_tiktoken.py CORPUS ENCODING"""

import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import tiktoken

if __name__ == "__main__":
    encoding = tiktoken.get_encoding(sys.argv[2])
    seconds = 0.0
    for path in sorted(Path(sys.argv[1]).rglob("*.parquet")):
        texts = pq.read_table(path)["text"].to_pylist()
        started = time.perf_counter()
        for text in texts:
            encoding.encode_to_numpy(text, disallowed_special=())
        seconds += time.perf_counter() - started
    print(seconds)
