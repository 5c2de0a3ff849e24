"""Peer: encode four files at a time with gigatoken, and write the ids to one flat file.

python -m benchmarks.peers.gigatoken_encode CORPUS OUTPUT TOKENIZER_JSON BOS EOS

This is the fastest way that we know to use gigatoken. Given the whole corpus at once, it mostly waits for page faults.
The script checks nothing, writes no index, and does not wait for the disk.
"""

import sys
from pathlib import Path

import awkward as ak
import gigatoken
import numpy as np

_FILES_AT_A_TIME = 4


def main(corpus: str, output: str, tokenizer_file: str, bos: str, eos: str) -> None:
    files = sorted(map(str, Path(corpus).rglob("*.parquet")))
    tokenizer = gigatoken.Tokenizer(tokenizer_file)
    opening, closing = (int(id).to_bytes(4, "little") for id in (bos, eos))
    Path(output).mkdir()
    with Path(output, "all.u32").open("wb", 1 << 20) as file:
        for first in range(0, len(files), _FILES_AT_A_TIME):
            source = gigatoken.ParquetFileSource(files[first : first + _FILES_AT_A_TIME], column="text")
            documents = tokenizer.encode_files(source)
            ids = ak.to_numpy(ak.flatten(documents)).data
            start = 0
            for end in np.cumsum(ak.to_numpy(ak.num(documents))).tolist():
                file.writelines([opening, ids[start:end], closing])
                start = end


if __name__ == "__main__":
    main(*sys.argv[1:])
