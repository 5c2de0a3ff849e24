"""Turn token rows that come as list columns, such as `input_ids` and `labels`, into a batch of flat ids."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.core.batch import Batch, Flags, Offsets, offsets_of
from shardsmith.core.columns import IGNORED_LABEL, LOSS_MASKS, PER_TOKEN
from shardsmith.core.ledger import Ledger


def unpack(batch: Batch, ledger: Ledger) -> Batch:
    """Move `input_ids` and the columns that go with it into the batch's arrays. A null list counts as absent."""
    if not batch.has("input_ids"):
        return batch
    ids, lengths = _flat(batch.rows["input_ids"])
    batch = Batch(batch.rows, ids, offsets_of(lengths))
    names = [name for name in PER_TOKEN if batch.has(name)]
    for name in "input_ids", *names:
        batch = _drop_ragged(batch, name, ledger)

    values = {name: _spread(batch, name) for name in names}
    attention = values["attention_mask"] != 0 if "attention_mask" in values else None
    masks = [values[name] != 0 for name in LOSS_MASKS if name in values]
    if "labels" in values:
        masks = [values["labels"] != IGNORED_LABEL]
    mask = np.logical_and.reduce(masks) if masks else None
    batch = replace(batch, rows=batch.rows.drop_columns(["input_ids", *names]), mask=mask, attention=attention)
    if mask is None or "labels" not in values:
        return batch
    return _drop_other_labels(batch, values["labels"], mask if attention is None else mask & attention, ledger)


def _flat(lists: pa.Array) -> tuple[NDArray[Any], Offsets]:
    values = lists.flatten()
    values = values.cast(pa.int8()) if pa.types.is_boolean(values.type) else values
    values = values.fill_null(0) if values.null_count else values
    return values.to_numpy(), pc.list_value_length(lists).fill_null(0).to_numpy()


def _drop_ragged(batch: Batch, name: str, ledger: Ledger) -> Batch:
    lists = batch.rows[name]
    lengths = pc.list_value_length(lists).fill_null(-1).to_numpy()
    other = np.flatnonzero((lengths != batch.lengths) & (lengths >= 0)).tolist()
    details = {row: f"{name} has {lengths[row]:,} items for {batch.lengths[row]:,} ids" for row in other}
    batch = ledger.drop(batch, "length_mismatch", details)
    if not (values := batch.rows[name].flatten()).null_count:
        return batch
    rows = pc.list_parent_indices(batch.rows[name]).filter(values.is_null()).unique().to_pylist()
    return ledger.drop(batch, "invalid_ids", dict.fromkeys(rows, f"{name} holds a null"))


def _spread(batch: Batch, name: str) -> NDArray[Any]:
    """Flatten a list column to one value for each id. A row without the list gets neutral values."""
    lists = batch.rows[name]
    values = _flat(lists)[0]
    if not lists.null_count:
        return values
    spread = batch.ids.astype(np.int64) if name == "labels" else np.ones(len(batch.ids), np.int64)
    spread[np.repeat(np.array(lists.is_valid()), batch.lengths)] = values
    return spread


def _drop_other_labels(batch: Batch, labels: NDArray[Any], trained: Flags, ledger: Ledger) -> Batch:
    details = {}
    for row, at in batch.first_in_row(np.flatnonzero(trained & (labels != batch.ids))).items():
        details[row] = f"token {at - batch.offsets[row]:,} is id {batch.ids[at]} but has the label {labels[at]}"
        if at + 1 < batch.offsets[row + 1] and labels[at] == batch.ids[at + 1]:
            details[row] += ", which is the next id: labels must not be shifted, as the model shifts them"
    return ledger.drop(batch, "labels_mismatch", details)


def count_masked_padding(rows: Batch) -> tuple[int, int | None]:
    """Count the ids that the attention mask hides, before `unpack`. Also return the first padded row's pad id."""
    if rows.attention is not None and len(hidden := np.flatnonzero(~rows.attention)):
        return len(hidden), int(rows.ids[hidden[0]])
    if not rows.has("attention_mask") or not len(hidden := np.flatnonzero(_flat(rows.rows["attention_mask"])[0] == 0)):
        return 0, None
    row = pc.list_parent_indices(rows.rows["attention_mask"])[hidden[0]].as_py()
    ids, mask = (rows.rows[name][row].as_py() or [] for name in ("input_ids", "attention_mask"))
    return len(hidden), next((id for id, attended in zip(ids[::-1], mask[::-1], strict=False) if not attended), None)
