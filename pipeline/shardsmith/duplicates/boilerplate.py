"""Find the n-grams that very many different documents share, such as those of a licence or a footer.

Counting every n-gram of a corpus would cost more than all the rest. So only *anchors* are counted, which are one
n-gram in eight, chosen by its hash. The n-grams that follow an anchor are taken to be as frequent as it is.

A frequent anchor is of one of two kinds. It is *boilerplate* if very many documents hold it that are mostly unlike each
other. Otherwise it is part of a *template*: its documents may be near copies, or each add a little to one long text.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Offsets, offsets_of
from shardsmith.duplicates.compiled.layout import ANCHOR_BITS, BOILERPLATE, RARE, TAG_BITS, TEMPLATE, UNSAMPLED
from shardsmith.duplicates.content import Ngrams, compiled_loops
from shardsmith.executors.task import Task, Worker
from shardsmith.shuffle.exchange import Exchange, Share
from shardsmith.tokenizer.kernels.compiled.layout import Bytes

# An anchor of that kind is held by at least so many documents. Exact copies count once.
_TEMPLATE_DOCUMENTS, _BOILERPLATE_DOCUMENTS = 25, 50
_MOST_ANCHORS = 1 << 21
# A document's tag is its family, and then some bits of the hash of its content. The family is some bits of one
# MinHash value, so two documents are of one family about as often as their similarity says.
_CONTENT_BITS = 16
_FAMILY_BITS = TAG_BITS - _CONTENT_BITS


def list_anchors(ngrams: Ngrams, signatures: Offsets, content_hashes: Offsets) -> Offsets:
    """Return a record for each anchor of each document."""
    tags = (signatures[:, 0] % (1 << _FAMILY_BITS)) << _CONTENT_BITS | content_hashes % (1 << _CONTENT_BITS)
    records = np.empty(len(ngrams.hashes), np.int64)
    count = compiled_loops()["list_anchors"](*ngrams, len(tags), tags, records)
    return records[:count].copy()


@dataclass(frozen=True)
class CountTask(Task[Share, pa.RecordBatch]):
    """Finds the frequent anchors of one window. If there are too many to keep, it keeps the most frequent."""

    anchors: Exchange

    def process(self, unit: Share, worker: Worker) -> pa.RecordBatch:
        records = np.empty(0, np.int64)
        for segments in unit.portions():
            records = np.concatenate([records, self.anchors.receive_records(segments, 1).ravel()])
            records.sort()
            records = records[np.append(True, records[1:] != records[:-1])]
        worker.advance(unit.size, 0)
        anchors, step = records >> TAG_BITS, _TEMPLATE_DOCUMENTS - 1
        frequent = np.unique(anchors[step:][anchors[step:] == anchors[:-step]])
        starts = anchors.searchsorted(frequent)
        documents = anchors.searchsorted(frequent, "right") - starts
        bounds = offsets_of(documents)
        # If one family has more than half of an anchor's sorted records, then it has the middle one.
        families = records[np.repeat(starts - bounds[:-1], documents) + np.arange(bounds[-1])] >> _CONTENT_BITS
        middle = families[bounds[:-1] + documents // 2]
        alike = families.searchsorted(middle, "right") - families.searchsorted(middle)
        is_boilerplate = (documents >= _BOILERPLATE_DOCUMENTS) & (2 * alike <= documents)
        kinds = np.where(is_boilerplate, BOILERPLATE, TEMPLATE).astype(np.uint8)
        kept = np.sort(np.argsort(-documents, kind="stable")[: _MOST_ANCHORS // len(self.anchors.windows)])
        return pa.record_batch({"anchor": frequent[kept], "kind": kinds[kept]})


@dataclass(frozen=True)
class FrequentAnchors:
    anchors: Offsets
    """In ascending order."""
    kinds: Bytes

    @classmethod
    def of(cls, outcomes: list[pa.RecordBatch]) -> "FrequentAnchors":
        """Join the outcomes of `CountTask`, which come in the order of their windows."""
        anchors = np.concatenate([np.empty(0, np.int64), *(each["anchor"].to_numpy() for each in outcomes)])
        return cls(anchors, np.concatenate([np.empty(0, np.uint8), *(each["kind"].to_numpy() for each in outcomes)]))

    def classify(self, ngrams: Offsets) -> Bytes:
        """Return the kind of each n-gram."""
        kinds = np.full(len(ngrams), UNSAMPLED, np.uint8)
        if len(self.anchors):
            sampled = np.flatnonzero(ngrams & ANCHOR_BITS == 0)
            anchors = ngrams[sampled] >> TAG_BITS
            at = self.anchors.searchsorted(anchors).clip(max=len(self.anchors) - 1)
            kinds[sampled] = np.where(self.anchors[at] == anchors, self.kinds[at], RARE)
        return kinds
