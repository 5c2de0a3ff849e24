"""Peer: encode the whole corpus in memory with gigatoken, write Megatron's files, and check nothing.

python -m benchmarks.peers.gigatoken_encode CORPUS OUTPUT TOKENIZER_JSON BOS EOS

This is the route of Megatron-LM's `tools/preprocess_data_fast.py`, one `encode_files` and then the write, at its
best: it imports no torch, lets gigatoken use every core, and frames each document as it writes. That tool's
`ak.concatenate` would more than double both the time and the memory.
"""

import itertools
import sys
from pathlib import Path

import awkward as ak
import gigatoken
import numpy as np

from benchmarks.harness.megatron_index import write_index


def main(corpus: str, output: str, tokenizer: str, bos: str, eos: str) -> None:
    source = gigatoken.ParquetFileSource(sorted(Path(corpus).rglob("*.parquet")), column="text")
    documents = gigatoken.Tokenizer(tokenizer).encode_files(source)
    lengths = ak.to_numpy(ak.num(documents))
    ids = ak.to_numpy(ak.flatten(documents)).data
    first, last = (int(id).to_bytes(4, "little") for id in (bos, eos))
    Path(output).mkdir()
    with Path(output, "all.bin").open("wb", 1 << 20) as file:
        for start, end in itertools.pairwise([0, *np.cumsum(lengths).tolist()]):
            file.writelines([first, ids[start:end], last])
    write_index(Path(output, "all.idx"), lengths + 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
