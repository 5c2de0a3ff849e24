"""Peer: read, map and write with Ray Data, and check nothing.

python -m benchmarks.peers.ray_data_map CORPUS OUTPUT TOKENIZER_JSON EOS lists|arrays

With `lists` it takes `encoding.ids`, as the tokenizers documentation does. With `arrays` it is tuned:
ids stay in NumPy, as 32-bit integers.
"""

import os
import sys
import tempfile

import numpy as np

from shardsmith.executors.ray.session import loopback_only


class Tokenize:
    def __init__(self, path: str, eos: int, style: str) -> None:
        import tokenizers

        tokenizers.set_max_threads(1)
        self.tokenizer = tokenizers.Tokenizer.from_file(path).compile()
        self.eos, self.style = eos, style

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, object]:
        encodings = self.tokenizer.encode_batch(list(batch["text"]), encode_special_tokens=True)
        if self.style == "lists":
            return {"id": batch["id"], "input_ids": [[*encoding.ids, self.eos] for encoding in encodings]}
        ids = [np.append(np.from_dlpack(encoding.ids_dlpack), self.eos).astype(np.int32) for encoding in encodings]
        return {"id": batch["id"], "input_ids": ids}


def main(corpus: str, output: str, tokenizer: str, eos: str, style: str) -> None:
    with loopback_only() as safe, tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        import ray.data

        ray.init(address="local", object_store_memory=2 << 30, _temp_dir=folder, **safe)
        # A pool of fixed size would hold every core, and leave none for reading and writing.
        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=len(os.sched_getaffinity(0)))
        rows = ray.data.read_parquet(corpus)
        settings = [tokenizer, int(eos), style]
        rows.map_batches(Tokenize, fn_constructor_args=settings, batch_size=1024, compute=pool).write_parquet(output)
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
