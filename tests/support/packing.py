"""Plain readers of a packed output, which use none of shardsmith's code, and textbook best fit."""

import json
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import xxhash

from tests.support import manifest

PER_PIECE = ("origin", "source", "row", "id", "piece", "starts_document", "ends_document", "is_chat")
PER_COPY = ("mix_source", "mix_repeat")


def stored_rows(output, split=None):
    """Read the rows of any format as Parquet rows, and add the name of the `shard` to each."""
    listed = manifest(output)
    found = []
    for shard in listed["shards"]:
        if split in (None, shard["split"]):
            path = output / shard["path"]
            rows = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else _binary_rows(path, listed)
            found += [row | {"shard": shard["path"]} for row in rows]
    return found


def _binary_rows(path, listed):
    ids = np.fromfile(path, listed["recipe"]["dtype"], offset=1024 * (listed["recipe"]["format"] == "llmc"))
    masks = [each for each in (path.with_suffix(".mask"), path.with_suffix(".ds.loss")) if each.exists()]
    labels = np.where(np.fromfile(masks[0], bool), ids.astype(int), -100) if masks else None
    rows, at = pq.read_table(path.with_suffix(".provenance.parquet")).to_pylist(), 0
    for row in rows:
        span, at = slice(at, at + row["tokens"]), at + row["tokens"]
        row |= {"input_ids": ids[span].tolist()} | ({"labels": labels[span].tolist()} if masks else {})
    assert at == len(ids)
    return rows


def pieces(output, split=None):
    found = []
    for row in stored_rows(output, split):
        if "seq_lengths" not in row:
            found.append({"piece": 0} | row)
            continue
        at = 0
        for number, length in enumerate(row["seq_lengths"][: len(row["row"])]):
            piece = {name: row[name][number] for name in (*PER_PIECE, *PER_COPY) if name in row}
            tokens = {name: row[name][at : at + length] for name in ("input_ids", "labels")}
            found.append(piece | tokens | {"shard": row["shard"]})
            at += length
    return found


def unpacked(output, split=None, column="input_ids"):
    """Join each document from its pieces. The keys are `(origin, source, row)`."""
    documents = defaultdict(list)
    for piece in sorted(pieces(output, split), key=lambda piece: piece["piece"]):
        documents[piece["origin"], piece["source"], piece["row"]] += piece[column]
    return dict(documents)


def copies(output, split="train"):
    """Return each copy of a document of a mixture, in stored order, with its joined ids and its `key`."""
    found, listed = {}, pieces(output, split)
    for piece in listed:
        key = piece["origin"], piece["source"], piece["row"]
        copy = found.setdefault((key, piece["mix_source"], piece["mix_repeat"]), piece | {"key": key, "parts": {}})
        assert piece["piece"] not in copy["parts"]
        copy["parts"][piece["piece"]] = piece["input_ids"]
    for copy in found.values():
        copy["input_ids"] = [id for _, ids in sorted(copy.pop("parts").items()) for id in ids]
    return list(found.values())


def textbook_rows(lengths, capacity):
    """Pack with best-fit-decreasing, and return the number of tokens in each row, in ascending order."""
    items = [min(capacity, length - start) for length in lengths for start in range(0, length, capacity)]
    rows = []
    for item in sorted(items, reverse=True):
        if fitting := [filled for filled in rows if filled + item <= capacity]:
            rows[rows.index(max(fitting))] += item
        else:
            rows.append(item)
    return sorted(rows)


def forge(output, edit):
    """Change the rows of the first Parquet shard, and make the manifest's checksum agree."""
    listed = manifest(output)
    path = output / listed["shards"][0]["path"]
    table = pq.read_table(path)
    edit(rows := table.to_pylist())
    pq.write_table(table.from_pylist(rows, table.schema), path)
    data = path.read_bytes()
    listed["shards"][0] |= {"bytes": len(data), "checksum": f"xxh3-128:{xxhash.xxh3_128_hexdigest(data)}"}
    (output / "manifest.json").write_text(json.dumps(listed, indent=1))
