"""What a loader must return, worked out from the stored rows in plain Python."""

import itertools

import numpy as np

from shardsmith import DataError, Loader
from tests.support import manifest
from tests.support.packing import stored_rows

NAMES = ("input_ids", "labels", "position_ids")


def expected_sequences(output, seq_len=None, split="train"):
    """Return each whole sequence as lists, with `(origin, source, row, offset, tokens)` for each of its `pieces`."""
    tokens = []
    for row in stored_rows(output, split):
        ids = row["input_ids"]
        owners = [(row["origin"], row["source"], row["row"])]
        if "seq_lengths" in row:
            owners = [*zip(row["origin"], row["source"], row["row"], strict=True), None]
        parts = [(object(), owner) for owner in owners]
        lengths = row.get("seq_lengths", [len(ids)])
        each = [part for part, length in zip(parts, lengths, strict=False) for _ in range(length)]
        tokens += zip(each, ids, row.get("labels", ids), strict=True)
    seq_len = seq_len or manifest(output)["recipe"]["packing"]["seq_len"]
    return [_sequence(tokens[start : start + seq_len]) for start in range(0, len(tokens) - seq_len + 1, seq_len)]


def _sequence(tokens):
    sequence = {name: [] for name in (*NAMES, "pieces")}
    for (_, owner), part in itertools.groupby(tokens, key=lambda token: token[0]):
        _, ids, labels = zip(*part, strict=True)
        if owner:
            sequence["pieces"].append((*owner, len(sequence["input_ids"]), len(ids)))
        sequence["input_ids"] += ids
        sequence["labels"] += [-100, *labels[1:]] if owner else [-100] * len(ids)
        sequence["position_ids"] += range(len(ids))
    return sequence


def assert_batch(batch, sequences):
    assert list(batch) == list(NAMES)
    for name in NAMES:
        assert batch[name].dtype == np.int64
        assert batch[name].tolist() == [sequence[name] for sequence in sequences], name


def same_batches(one, other):
    return all(np.array_equal(one[name], other[name]) for name in NAMES)


def count_refused(output, clean, seq_len=2048):
    """Read every step, and assert that each is either right or refused."""
    loader, refused = Loader(output, len(clean[0]["labels"]), seq_len=seq_len), 0
    for step, batch in enumerate(clean):
        try:
            assert same_batches(loader[step], batch)
        except DataError:
            refused += 1
    return refused


def flip_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)
