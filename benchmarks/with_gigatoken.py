"""Peer: encode the whole corpus in memory with gigatoken, write Megatron's files, and check nothing.

with_gigatoken.py CORPUS OUTPUT TOKENIZER_JSON BOS EOS awkward|slices

`awkward` is the route of Megatron-LM's `tools/preprocess_data_fast.py`: one `encode_files`, the frame added
with `ak.concatenate`, then one write. It spares that tool's import of torch, and lets gigatoken use every core.
`slices` is tuned: it frames each document as it writes, so the ids are never copied.
"""

import itertools
import sys
from pathlib import Path

import awkward as ak
import gigatoken
import numpy as np
from megatron_index import write_index


def main(corpus: str, output: str, tokenizer: str, bos: str, eos: str, style: str) -> None:
    source = gigatoken.ParquetFileSource(sorted(Path(corpus).rglob("*.parquet")), column="text")
    documents = gigatoken.Tokenizer(tokenizer).encode_files(source)
    lengths = ak.to_numpy(ak.num(documents))
    Path(output).mkdir()
    with Path(output, "all.bin").open("wb", 1 << 20) as file:
        if style == "awkward":
            opening, closing = (ak.singletons(np.full(len(lengths), int(id), np.uint32)) for id in (bos, eos))
            file.write(ak.to_numpy(ak.flatten(ak.concatenate([opening, documents, closing], axis=1))).data)
        else:
            ids = ak.to_numpy(ak.flatten(documents)).data
            first, last = (int(id).to_bytes(4, "little") for id in (bos, eos))
            for start, end in itertools.pairwise([0, *np.cumsum(lengths).tolist()]):
                file.writelines([first, ids[start:end], last])
    write_index(Path(output, "all.idx"), lengths + 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
