"""Read one epoch with a data loader, on one core, for each line on stdin. Print its seconds as a line of JSON.

    python -m benchmarks.peers.loaders LOADER FOLDER BATCH

FOLDER is a packed output, in OLMo's format for any loader but shardsmith. No loader shuffles. A peer gives only ids,
so the line `true` makes this script add labels and positions with NumPy. A first epoch adds up all three arrays,
so that the suite can see that every loader gave the same.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

SEQ_LEN, EOS, PAD = 2048, 128001, 128004
Epoch = Callable[[], Iterator[Any]]


def shard_paths(folder: Path) -> list[Path]:
    return [folder / shard["path"] for shard in json.loads((folder / "manifest.json").read_text())["shards"]]


def with_shardsmith(folder: Path, batch: int, scratch: Path) -> Epoch:
    import shardsmith

    return lambda: iter(shardsmith.Loader(folder, batch))


def with_olmo(folder: Path, batch: int, scratch: Path) -> Epoch:
    from olmo_core.data import DataCollator, NumpyFSLDataLoader, NumpyFSLDataset

    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "vocab_size": 128256}
    data = NumpyFSLDataset(*shard_paths(folder), sequence_length=SEQ_LEN, dtype=np.uint32, **ids)
    data.work_dir = scratch
    data.prepare()
    collator = DataCollator(pad_token_id=ids["pad_token_id"])
    options = {"global_batch_size": batch * SEQ_LEN, "work_dir": scratch, "shuffle": False, "num_threads": 0}
    loader = NumpyFSLDataLoader(data, collator=collator, **options)

    def epoch() -> Iterator[Any]:
        loader.reshuffle(1, in_memory=True)
        yield from (each["input_ids"] for each in loader)
        loader.reset()

    return epoch


def read_rows(folder: Path) -> np.ndarray:
    return np.concatenate([np.fromfile(path, np.int32) for path in shard_paths(folder)]).reshape(-1, SEQ_LEN)


def batch_with_grain(rows: Any, batch: int) -> Epoch:
    import grain

    batches = rows.batch(batch, drop_remainder=True)
    return lambda: iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


def with_grain_on_memory_map(folder: Path, batch: int, scratch: Path) -> Epoch:
    import grain

    np.save(scratch / "ids.npy", read_rows(folder))
    return batch_with_grain(grain.MapDataset.source(np.asarray(np.load(scratch / "ids.npy", mmap_mode="r"))), batch)


def with_grain_on_records(folder: Path, batch: int, scratch: Path) -> Epoch:
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(path := str(scratch / "ids.array_record"), "group_size:1,uncompressed")
    for ids in read_rows(folder):
        writer.write(ids.tobytes())
    writer.close()
    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(path))
    return batch_with_grain(records.map(lambda record: np.frombuffer(record, np.int32)), batch)


def write_litdata(folder: Path, target: Path) -> None:
    from litdata.streaming import Cache, TokensLoader

    writer = Cache(str(target), chunk_size=SEQ_LEN * 8192, item_loader=TokensLoader())
    for number, ids in enumerate(read_rows(folder)):
        writer[number] = ids
    writer.done()
    writer.merge()


def with_litdata(folder: Path, batch: int, scratch: Path) -> Epoch:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    write_litdata(folder, scratch)
    data = StreamingDataset(str(scratch), item_loader=TokensLoader(block_size=SEQ_LEN))
    return lambda: iter(StreamingDataLoader(data, batch_size=batch, drop_last=True))


def with_zephon(folder: Path, batch: int, scratch: Path) -> Epoch:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    write_litdata(folder, scratch)
    index = json.loads((scratch / "index.json").read_text())
    index["config"]["block_size"] = SEQ_LEN
    (scratch / "index.json").write_text(json.dumps(index))
    data = Dataset.from_path("train", str(scratch))

    def epoch() -> Iterator[Any]:
        source = StaticMixtureWorkSource([data], {"train": 1.0}, chunk_size=batch, shuffle_shards=False)
        for each in Pipeline(source).batch(batch).options(runner="inline"):
            yield np.stack([record.payload for record in each.records])

    return epoch


LOADERS = {
    "shardsmith": with_shardsmith,
    "OLMo-core": with_olmo,
    "Grain, memory map": with_grain_on_memory_map,
    "Grain, ArrayRecord": with_grain_on_records,
    "litdata": with_litdata,
    "Zephon": with_zephon,
}


def add_labels(batch: Any) -> dict[str, np.ndarray]:
    """Make shardsmith's three arrays from a peer's ids, finding the documents by their EOS."""
    if isinstance(batch, dict):
        return batch
    stored = np.asarray(batch).ravel()
    ids, labels, positions = np.empty((3, len(stored)), np.int64)
    ids[:], labels[:] = stored, stored
    starts = np.union1d(np.flatnonzero(stored[:-1] == EOS) + 1, np.arange(0, len(stored), SEQ_LEN))
    labels[starts] = -100
    labels[stored == PAD] = -100
    np.subtract(count_to(len(stored)), np.repeat(starts, np.diff(starts, append=len(stored))), out=positions)
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


count_to = cache(np.arange)


def main() -> None:
    name, folder, batch = sys.argv[1:]
    # LitData can ask PyPI for its latest version, and Grain can export metrics.
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false"}
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # Some loaders print their progress.
    answers, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory() as scratch:
        epoch = LOADERS[name](Path(folder), int(batch), Path(scratch))
        sums = [[values.sum() for values in add_labels(each).values()] for each in epoch()]
        print(json.dumps({"steps": len(sums), "sums": np.sum(sums, axis=0).tolist()}), file=answers, flush=True)
        for with_labels in map(json.loads, sys.stdin):
            started = time.perf_counter()
            for _ in map(add_labels, epoch()) if with_labels else epoch():
                pass
            print(json.dumps(time.perf_counter() - started), file=answers, flush=True)


if __name__ == "__main__":
    main()
