"""Simulate a packed output of trillions of tokens, with the files that `pack` would write for so many.

One shard of 2^32 tokens is made from a small real one, and every listed shard is a link to it. Its footer, its block
checksums and the manifest have their real sizes. Its row groups all point at the same bytes, and the rest is a hole.
"""

import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

SHARD_TOKENS = 1 << 32
INPUT_FILES = 100_000
_PROVENANCE_GROUP_ROWS = 1 << 17
_PAGE_INDEX = b"shardsmith.page_index"


def simulate(packed: Path, target: Path, tokens: float) -> None:
    manifest = json.loads((packed / "manifest.json").read_text())
    for name in "shards", "block-checksums":
        (target / name).mkdir(parents=True)
    (target / "shardsmith.json").write_bytes((packed / "shardsmith.json").read_bytes())
    grow = _grow_parquet if manifest["recipe"]["format"] == "parquet" else _grow_binary
    shard = grow(packed, manifest, target)
    count = math.ceil(tokens / shard["tokens"])
    manifest["shards"] = [_link(target, shard, number) for number in range(count)]
    total = count * shard["tokens"]
    manifest["counts"] |= {"kept": count * shard["documents"], "tokens": total, "trained_tokens": total}
    manifest["inputs"] = manifest["inputs"][:1] * INPUT_FILES
    (target / "manifest.json").write_text(json.dumps(manifest, indent=1))


def _grow_parquet(packed: Path, manifest: dict[str, Any], target: Path) -> dict[str, Any]:
    real = manifest["shards"][0]
    copies = SHARD_TOKENS // real["tokens"]
    entry = _repeat_row_groups((packed / real["path"]).read_bytes(), copies, target, ".parquet", real["block_bytes"])
    return real | entry | {name: real[name] * copies for name in ("documents", "sequences", "tokens")}


def _grow_binary(packed: Path, manifest: dict[str, Any], target: Path) -> dict[str, Any]:
    real = manifest["shards"][0]
    rows = pq.read_table((packed / real["path"]).with_suffix(".provenance.parquet"))
    rows = rows.take(np.random.default_rng(0).integers(len(rows), size=_PROVENANCE_GROUP_ROWS))
    pq.write_table(rows, group := io.BytesIO(), compression="zstd", use_dictionary=["source"], write_statistics=False)
    group_tokens = int(rows["tokens"].to_numpy().sum())
    copies, block = SHARD_TOKENS // group_tokens, real["block_bytes"]
    side = _repeat_row_groups(group.getvalue(), copies, target, ".provenance.parquet", block)
    size = copies * group_tokens * np.dtype(manifest["recipe"]["dtype"]).itemsize
    entry = _write_with_hole(b"", size, b"", target, Path(real["path"]).suffix, block)
    counts = {"documents": copies * len(rows), "sequences": copies * len(rows), "tokens": copies * group_tokens}
    return real | entry | counts | {"side_files": [side]}


def _repeat_row_groups(real: bytes, copies: int, target: Path, suffix: str, block: int) -> dict[str, Any]:
    own = pq.read_metadata(pa.BufferReader(real))
    with pq.ParquetWriter(empty := io.BytesIO(), own.schema.to_arrow_schema()) as writer:
        if _PAGE_INDEX in own.metadata:
            writer.add_key_value_metadata({_PAGE_INDEX: json.dumps(json.loads(own.metadata[_PAGE_INDEX]) * copies)})
    footer = pq.read_metadata(pa.BufferReader(empty.getvalue()))
    for _ in range(copies):
        footer.append_row_groups(own)
    footer.write_metadata_file(tail := io.BytesIO())
    return _write_with_hole(real, len(real) * (copies - 1), tail.getvalue(), target, suffix, block)


def _write_with_hole(head: bytes, hole: int, tail: bytes, target: Path, suffix: str, block: int) -> dict[str, Any]:
    """Write a sparse file and its block checksums, and return its entry for the manifest."""
    head += bytes(-len(head) % block)
    tail = bytes(hole % block) + tail
    path = f"shards/real{suffix}"
    with (target / path).open("wb") as file:
        file.write(head)
        file.seek(hole // block * block, io.SEEK_CUR)
        file.write(tail)
        size = file.truncate()

    def checksums(data: bytes) -> bytes:
        return b"".join(xxhash.xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block))

    listed = checksums(head) + checksums(bytes(block)) * (hole // block) + checksums(tail)
    (target / f"block-checksums/real{suffix}.xxh3").write_bytes(listed)
    summed = f"xxh3-128:{xxhash.xxh3_128_hexdigest(listed)}"
    # The checksum of the whole file is wrong. Only a reader of the whole file would notice.
    return {"path": path, "bytes": size, "checksum": summed, "block_checksums": summed, "block_bytes": block}


def _link(target: Path, shard: dict[str, Any], number: int) -> dict[str, Any]:
    def link(entry: dict[str, Any]) -> dict[str, Any]:
        name = Path(entry["path"]).name
        own = name.replace("real", f"train-{number:010}-{number:016x}")
        (target / "shards" / own).symlink_to(name)
        (target / f"block-checksums/{own}.xxh3").symlink_to(f"{name}.xxh3")
        return entry | {"path": f"shards/{own}"}

    return link(shard) | {"side_files": list(map(link, shard["side_files"]))}
