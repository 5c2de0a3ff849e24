"""Decide whether a document is a copy of an earlier one, by comparing the two themselves."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.core.batch import Batch, Flags, Offsets, offsets_of
from shardsmith.duplicates.boilerplate import FrequentAnchors
from shardsmith.duplicates.compiled.layout import BOILERPLATE, COUNTS, RARE, TEMPLATE, UNION, UNSAMPLED
from shardsmith.duplicates.content import NGRAM_WORDS, Ngrams, Speller, compiled_loops, is_partly_trained, trained_part
from shardsmith.words.folding import Style

Shares = NDArray[np.float64]

# New words make a passage if there are so many in a row, or if a few lie closer together than random edits would,
# but for this chance.
_PASSAGE_WORDS = 4
_FEW_WORDS = range(3, 7)
_CHANCE = 0.002


@dataclass(frozen=True)
class Side:
    """One of the two documents of each pair. Pair `i` has the document `numbers[i]` of the batch."""

    documents: Batch
    numbers: Offsets
    speller: Speller

    def select(self, pairs: Offsets) -> "Side":
        """Keep only these pairs, and only the documents that they need."""
        needed, numbers = np.unique(self.numbers[pairs], return_inverse=True)
        documents = self.documents if len(needed) == len(self.documents) else self.documents.take(needed)
        return Side(documents, numbers, self.speller)


def are_equal(own: Side, match: Side) -> Flags:
    """Flag the pairs that are exact copies."""
    ours, theirs = own.speller.spell(own.documents), match.speller.spell(match.documents)
    is_equal: Flags = ours.sizes()[own.numbers] == theirs.sizes()[match.numbers]
    pairs = np.flatnonzero(is_equal)
    is_equal[pairs] = np.array(pc.equal(ours.take(own.numbers[pairs]), theirs.take(match.numbers[pairs])), bool)
    return is_equal


def measure_near_copies(own: Side, match: Side, least: float, frequent: FrequentAnchors) -> Shares:
    """Return the similarity of each pair in which the own document is a near copy, and 0 for the other pairs.

    The similarity is the lowest Jaccard index of the pair's n-grams: without punctuation and with it, of the whole
    documents and of their trained parts. It must reach `least`, and must do so without the boilerplate too.
    """
    similarities = np.zeros(len(own.numbers))
    plain = _count(own, match, Style.WORDS, frequent=frequent)
    pairs = np.flatnonzero(_jaccard(plain) >= least)
    if not len(pairs):
        return similarities
    own, match, plain = own.select(pairs), match.select(pairs), plain[pairs]
    punctuated = _count(own, match, Style.SPACED_WORDS)
    ignored = _share_to_ignore(own, match, plain)
    is_alike = np.minimum(_jaccard(plain, ignored), _jaccard(punctuated, ignored)) >= least
    lowest = np.minimum.reduce([_jaccard(plain), _jaccard(punctuated), _measure_trained_parts(own, match)])
    similarities[pairs] = np.where(is_alike & (lowest >= least), lowest, 0)
    return similarities


def _share_to_ignore(own: Side, match: Side, counts: Offsets) -> Shares:
    """Return the share of each pair's shared n-grams that is no sign of likeness.

    Boilerplate never is. A template is not if the own document adds a passage to it, since that is its real content.
    """
    ignored = counts[:, BOILERPLATE].copy()
    if len(pairs := np.flatnonzero(counts[:, TEMPLATE])):
        ignored[pairs] += np.where(_adds_passage(own.select(pairs), match.select(pairs)), counts[pairs, TEMPLATE], 0)
    sampled = counts[:, [RARE, TEMPLATE, BOILERPLATE]].sum(axis=1)
    shares: Shares = ignored / np.maximum(sampled, 1)
    return shares


def _adds_passage(own: Side, match: Side) -> Flags:
    """Flag the pairs in which the own document's new words form a sentence or fill in a form, unlike stray edits."""
    ours, arguments = _prepare(own, match, Style.WORDS, 2)
    lengths = np.diff(ours.bounds)[own.numbers] + 1
    bounds = offsets_of(lengths)
    marks = np.empty(bounds[-1], np.uint8)
    compiled_loops()["mark_new_words"](*arguments, marks)
    places = np.flatnonzero(marks)
    pair_of = bounds.searchsorted(places, "right") - 1
    totals = np.bincount(pair_of, minlength=len(lengths)).astype(np.float64)
    has_passage = np.zeros(len(lengths), bool)
    for count in _FEW_WORDS:
        # Each of these places starts a group of `count` new words of one document.
        firsts = np.flatnonzero(pair_of[count - 1 :] == pair_of[: 1 - count])
        pairs, width = pair_of[firsts], places[firsts + count - 1] - places[firsts]
        ways = np.prod([totals[pairs] - chosen for chosen in range(count)], axis=0) / math.factorial(count - 1)
        is_dense = ways * (width / lengths[pairs]) ** (count - 1) < _CHANCE
        # Three in a row are no passage, since two edits also make the word between them new.
        has_passage[pairs[np.where(width == count - 1, count >= _PASSAGE_WORDS, is_dense)]] = True
    return has_passage


def _measure_trained_parts(own: Side, match: Side) -> Shares:
    """Two conversations with one long prompt and different answers are not copies."""
    similarities = np.ones(len(own.numbers))
    is_masked = is_partly_trained(own.documents)[own.numbers] | is_partly_trained(match.documents)[match.numbers]
    if len(pairs := np.flatnonzero(is_masked)):
        sides = [side.select(pairs) for side in (own, match)]
        own, match = (replace(side, documents=trained_part(side.documents)) for side in sides)
        similarities[pairs] = np.minimum(
            _jaccard(_count(own, match, Style.WORDS)), _jaccard(_count(own, match, Style.SPACED_WORDS))
        )
    return similarities


def _jaccard(counts: Offsets, ignored: Shares | float = 0.0) -> Shares:
    """Return the Jaccard index once this share of the shared n-grams is left out. It is 1 if no n-gram is left."""
    shared = counts[:, [UNSAMPLED, RARE, TEMPLATE, BOILERPLATE]].sum(axis=1)
    telling = shared * (1 - ignored)
    union = telling + (counts[:, UNION] - shared)
    indices: Shares = np.divide(telling, union, out=np.ones(len(counts)), where=union > 0)
    return indices


def _count(own: Side, match: Side, style: Style, frequent: FrequentAnchors | None = None) -> Offsets:
    """Return a row of counts for each pair, as `compare_ngrams` describes them."""
    ours, arguments = _prepare(own, match, style, NGRAM_WORDS)
    kinds = frequent.classify(ours.hashes) if frequent else np.full(len(ours.hashes), UNSAMPLED, np.uint8)
    counts = np.zeros((len(own.numbers), COUNTS), np.int64)
    compiled_loops()["compare_ngrams"](*arguments, kinds, counts)
    return counts


def _prepare(own: Side, match: Side, style: Style, n: int) -> tuple[Ngrams, tuple[object, ...]]:
    """Return the own documents' n-grams, and the first arguments of a loop that compares the pairs."""
    ours, theirs = (side.speller.decoder.hash_ngrams(side.documents, style, n) for side in (own, match))
    largest = (np.diff(ours.bounds)[own.numbers] + np.diff(theirs.bounds)[match.numbers]).max()
    pairs = np.column_stack([own.numbers, match.numbers])
    return ours, (*ours, *theirs, pairs, len(pairs), np.empty(4 * largest + 1, np.int64))
