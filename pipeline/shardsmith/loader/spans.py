"""A span of stored ids, and the arrays that a trainer gets from one."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardsmith.core.batch import Flags, Ids, Offsets, offsets_of
from shardsmith.core.columns import IGNORED_LABEL

Arrays = dict[str, NDArray[np.int64]]
_Counts = NDArray[np.unsignedinteger[Any]]


class Layout(NamedTuple):
    """How consecutive ids divide into parts. A part is a piece of a document, or the padding of a sequence."""

    offsets: Offsets
    """The id at which each part starts, followed by the number of ids."""
    is_padding: Flags

    def find_parts(self, start: int, stop: int) -> slice:
        """Return the parts that have an id from `start` up to `stop`."""
        return slice(int(self.offsets.searchsorted(start, "right")) - 1, int(self.offsets.searchsorted(stop)))

    def cut(self, start: int, stop: int) -> "Layout":
        parts = self.find_parts(start, stop)
        offsets = self.offsets[parts.start : parts.stop + 1] - start
        offsets[0], offsets[-1] = 0, stop - start
        return Layout(offsets, self.is_padding[parts])


class Span(NamedTuple):
    """Consecutive stored ids, with their padding."""

    ids: Ids
    mask: Flags | None
    """The loss mask. None means that every id is trained unless it is padding."""
    layout: Layout

    def cut(self, start: int, stop: int) -> "Span":
        mask = None if self.mask is None else self.mask[start:stop]
        return Span(self.ids[start:stop], mask, self.layout.cut(start, stop))


def join_spans(spans: Sequence[Span]) -> Span:
    if len(spans) == 1:
        return spans[0]
    masks = [span.mask for span in spans if span.mask is not None]
    layout = Layout(
        offsets_of(np.concatenate([np.diff(span.layout.offsets) for span in spans])),
        np.concatenate([span.layout.is_padding for span in spans]),
    )
    return Span(np.concatenate([span.ids for span in spans]), np.concatenate(masks) if masks else None, layout)


def build_arrays(span: Span, seq_len: int) -> Arrays:
    """Return the ids, labels and positions of a span of whole sequences. They are int64, as PyTorch's losses need."""
    # One allocation serves all three, because an allocator is likelier to reuse one block than to keep three.
    input_ids, labels, position_ids = np.empty((3, len(span.ids)), np.int64)
    input_ids[:] = span.ids
    labels[:] = span.ids
    if span.mask is not None:
        np.copyto(labels, IGNORED_LABEL, where=~span.mask)
    offsets, is_padding = span.layout
    for start, stop in zip(offsets[:-1][is_padding].tolist(), offsets[1:][is_padding].tolist(), strict=True):
        labels[start:stop] = IGNORED_LABEL
    # A part also starts wherever a sequence does. An offset that is then listed twice only adds an empty part.
    offsets = np.concatenate((offsets, np.arange(0, len(span.ids), seq_len)))
    offsets.sort()
    # The first token of a piece would be predicted from the last token of another document.
    labels[offsets[:-1]] = IGNORED_LABEL
    position_ids[:] = _count_in_parts(offsets, seq_len)
    arrays = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
    return {name: values.reshape(-1, seq_len) for name, values in arrays.items()}


def _count_in_parts(offsets: Offsets, seq_len: int) -> _Counts:
    """Number the ids of each part from 0, in the narrowest type that holds a position, so as to stay in the cache."""
    counts = _count_to(int(offsets[-1]), seq_len)
    # Both terms wrap around in that type, but their difference is right, because it is less than `seq_len`.
    starts = offsets[:-1].astype(counts.dtype).repeat(offsets[1:] - offsets[:-1])
    return np.subtract(counts, starts, out=starts)


@lru_cache(maxsize=2)
def _count_to(stop: int, seq_len: int) -> _Counts:
    return np.arange(stop).astype(np.min_scalar_type(seq_len - 1))
