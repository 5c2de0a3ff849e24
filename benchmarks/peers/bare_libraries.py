"""Baseline: start, read, encode, decode and write as a command does, but with the libraries alone.

python -m benchmarks.peers.bare_libraries JSON

The JSON has the fields of `Job`. The script checks nothing and keeps no records. One thread runs on each core,
and each input file gets one output file.
"""

import base64
import gc
import io
import itertools
import math
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardsmith.core.process import tune_process

# The libraries get the settings that the command gives them, and those are read on import.
# ruff: noqa: E402
tune_process()

import fsspec
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.peers import bare_readers

_BATCH_BYTES = 4 << 20
_BATCH_TOKENS = 1 << 20
_STREAMED_BYTES = 64 << 20
_TYPES = {"input_ids": pa.int32(), "labels": pa.int32(), "attention_mask": pa.int8()}


@dataclass
class Job:
    steps: list[str]
    """The steps after reading. `encode` encodes and decodes texts, `re-encode` decodes and encodes ids,
    `look up` maps ids to new ids, and `write` writes the result."""
    tokenizers: list[str]
    """The script loads every tokenizer in this list, and uses the last."""
    files: str | None = None
    """A glob for the input files, as a local path or a URL."""
    descriptions: tuple[str, ...] = ()
    """Globs for the JSON files that describe an output, which are read first."""
    output: str = ""
    format: str = "parquet"
    columns: tuple[str, ...] = ("input_ids",)
    """The list columns of a Parquet output."""
    sample: tuple[int, int] | None = None
    """How many ids to `re-encode` in all, and the fewest to take from each file. None means every id."""


@dataclass
class Library:
    """The calls of one tokenizer library, under common names."""

    encode: Callable[[list[str]], list[Any]]
    as_array: Callable[[Any], Any]
    decode: Callable[[Any], str]
    """Decode one result of `encode`, or a list of ids."""
    size: int


def _load_encoding(name: str) -> Any:
    """Return a named tiktoken encoding, or the encoding in a file of Meta's or Mistral's."""
    import tiktoken

    from shardsmith.tokenizer.files import patterns

    if name.startswith("tiktoken:"):
        return tiktoken.get_encoding(name.removeprefix("tiktoken:"))
    if name.endswith(".json"):
        tekken = msgspec.json.decode(Path(name).read_bytes())
        config = tekken["config"]
        used = tekken["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
        pattern, pairs = config["pattern"], ((token["token_bytes"], token["rank"]) for token in used)
    else:
        pattern = patterns.LLAMA3 if Path(name).parent.name == "llama3" else patterns.O200K
        pairs = map(str.split, Path(name).read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in pairs}
    return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def _load_tokenizer(name: str) -> Any:
    import tokenizers

    tokenizers.set_max_threads(1)
    if not name.endswith("vocab.json"):
        return tokenizers.Tokenizer.from_file(f"{name}/tokenizer.json")
    merges = Path(name).with_name("merges.txt").read_text().splitlines()[1:]
    model = {"type": "BPE", "vocab": msgspec.Raw(Path(name).read_bytes()), "merges": list(map(str.split, merges))}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {"version": "1.0", "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    return tokenizers.Tokenizer.from_str(msgspec.json.encode(spec).decode())


def load(name: str) -> Library:
    is_metas = Path(name).parent.name in ("llama3", "llama4")
    if name.endswith(".model") and not is_metas:
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor(model_file=name, num_threads=1)
        return Library(processor.encode_as_numpy, np.asarray, processor.decode, len(processor))
    if name.startswith("tiktoken:") or name.endswith("tekken.json") or is_metas:
        encoding = _load_encoding(name)
        return Library(
            lambda texts: list(map(encoding.encode_ordinary, texts)), np.array, encoding.decode, encoding.n_vocab
        )
    compiled = _load_tokenizer(name).compile()
    return Library(
        partial(compiled.encode_batch, encode_special_tokens=True),
        lambda encoding: np.from_dlpack(encoding.ids_dlpack),
        partial(compiled.decode, skip_special_tokens=False),
        compiled.get_vocab_size(),
    )


def read(fs: Any, path: str, size: int) -> Iterator[list[str] | pa.ListArray]:
    """Yield a file's contents as batches of texts or of ids."""
    if path.endswith(bare_readers.SUFFIXES) or ("s3" not in fs.protocol and Path(path).is_dir()):
        yield from bare_readers.read_texts(path)
        return
    with fs.open(path, "rb", size=size) if "s3" in fs.protocol else pa.OSFile(path) as file:
        if path.endswith(".parquet"):
            parquet = pq.ParquetFile(file, pre_buffer=size < _STREAMED_BYTES, buffer_size=_BATCH_BYTES)
            name = "text" if "text" in parquet.schema_arrow.names else "input_ids"
            group = parquet.metadata.row_group(0)
            rows = max(group.num_rows * _BATCH_BYTES // group.total_byte_size, 1)
            for batch in parquet.iter_batches(rows, columns=[name], use_threads=False):
                yield _texts(batch[name]) if name == "text" else batch[name]
        elif path.endswith(".arrow"):
            yield from (_texts(batch["text"]) for batch in pa.ipc.open_stream(file))
        elif ".jsonl" in path:
            stream = io.BufferedReader(
                pa.CompressedInputStream(file, "gzip") if path.endswith(".gz") else file, 1 << 20
            )
            while lines := stream.readlines(_BATCH_BYTES):
                objects = list(map(msgspec.json.decode, lines))
                if "text" in objects[0]:
                    yield [each["text"] for each in objects]
                else:
                    yield pa.array([each["input_ids"] for each in objects], pa.list_(pa.int32()))
        else:
            # Binary shards are read only with GPT-2, whose ids take 16 bits.
            while len(ids := np.frombuffer(file.read(2 * _BATCH_TOKENS), np.uint16)):
                yield pa.ListArray.from_arrays([0, len(ids)], ids)


def _texts(column: pa.Array) -> list[str]:
    with suppress(UnicodeDecodeError):
        return list(column.to_pylist())
    texts = []
    for data in column.view(pa.large_binary()).to_pylist():
        with suppress(UnicodeDecodeError):
            texts.append(data.decode())
    return texts


def _column(ids: pa.ListArray, name: str) -> pa.ListArray:
    return pa.ListArray.from_arrays(ids.offsets, np.ones(len(ids.values), np.int8)) if name == "attention_mask" else ids


@contextmanager
def writing(url: str, job: Job, dtype: str) -> Iterator[Callable[[pa.ListArray], object]]:
    """Yield a function that writes a batch. At the end, flush a local file to the disk or upload a remote file."""
    remote = "://" in url
    with tempfile.NamedTemporaryFile() if remote else Path(url).open("wb") as file:
        if job.format == "parquet":
            options = {"compression_level": 1, "use_dictionary": False, "write_statistics": False}
            schema = pa.schema({name: pa.list_(_TYPES[name]) for name in job.columns})
            with pq.ParquetWriter(file.name, schema, compression="zstd", data_page_version="1.0", **options) as writer:
                yield lambda ids: writer.write_table(
                    pa.table([_column(ids, name) for name in job.columns], schema=schema)
                )
        else:
            yield lambda ids: file.write(ids.values.to_numpy().astype(dtype, copy=False).data)
        file.flush()
        if remote:
            fsspec.filesystem("s3").put_file(file.name, url)
        else:
            os.fsync(file.fileno())


class Worker:
    def __init__(self, job: Job, library: Library, files: int) -> None:
        self._job, self._library = job, library
        self._sample = job.sample and max(job.sample[0] // files, job.sample[1])
        self._new_ids = np.arange(library.size - 1, -1, -1, dtype=np.int32)

    def drain(self, number: int, batches: Iterator[Any], turn: threading.Lock) -> None:
        """Process batches until the file ends. Threads that share a file hold `turn` while they read."""
        dtype = "uint16" if self._library.size <= 1 << 16 else "int32"
        target = f"{self._job.output}/{number}"
        with writing(target, self._job, dtype) if "write" in self._job.steps else nullcontext(len) as write:
            for step in itertools.count():
                with turn:
                    batch = next(batches, None)
                if batch is None:
                    return
                write(self._process(batch, step))

    def _process(self, batch: Any, step: int) -> pa.ListArray:
        steps, library = self._job.steps, self._library
        if "encode" in steps:
            encodings = library.encode(batch)
            for encoding in encodings:
                library.decode(encoding)
            arrays = list(map(library.as_array, encodings))
            return pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), np.concatenate(arrays, dtype=np.int32))
        if "re-encode" in steps and not (self._sample and step):
            library.encode([library.decode(batch.values.to_numpy()[: self._sample].tolist())])
        if "look up" in steps:
            return pa.ListArray.from_arrays(batch.offsets, self._new_ids.take(batch.values.to_numpy()))
        return batch


def main(job: Job) -> None:
    libraries = list(map(load, job.tokenizers))
    for url in job.descriptions:
        fs, pattern = fsspec.core.url_to_fs(url)
        for data in fs.cat(fs.glob(pattern)).values():
            msgspec.json.decode(data)
    if not job.files:
        return
    fs, pattern = fsspec.core.url_to_fs(job.files)
    files = fs.glob(pattern, detail=True)
    if log := next((path for path in files if path.endswith("/_delta_log")), None):
        files = {path: files[path] for path in bare_readers.live_files(log.removesuffix("/_delta_log"))}
    if not files:
        sys.exit(f"Nothing matches {job.files}")
    if job.output and "://" not in job.output:
        Path(job.output).mkdir()
    cores = len(os.sched_getaffinity(0))
    sources = [(read(fs, path, info["size"]), threading.Lock()) for path, info in files.items()]
    shares = sources * math.ceil(cores / len(sources))
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(Worker(job, libraries[-1], len(shares)).drain, itertools.count(), *zip(*shares, strict=True)))


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=Job))
    # The interpreter would otherwise search every object for garbage on its way out.
    gc.freeze()
