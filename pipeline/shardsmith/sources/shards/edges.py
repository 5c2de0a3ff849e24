"""The two ends of a binary shard that has no index: its delimiter, its seams with other files, and its filler."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Ids
from shardsmith.formats import foreign
from shardsmith.formats.base import Files, Format, ShardFault
from shardsmith.sources.layout import ReadOptions

_TAIL_IDS = 1 << 13
_LONGEST_READ = 1 << 22
_SHORTEST_FILLER_AT_A_CUT = 8
_SHORTEST_FILLER_AT_A_SEAM = 256
_SHORTEST_ROW = 16
_UNLIKELY = 1e6
_ROUND_SIZES = (100, 128)
_FEWEST_COUNTED = 3
_FEWEST_COMPARED = 8


class Grid(NamedTuple):
    """The file consists of rows of one length, which are padded with one id."""

    length: int
    pad: int


@dataclass(frozen=True)
class Edges:
    opens_with_bos: bool = False
    """Whether a BOS before each document is what divides the file."""
    cut_start: bool = False
    cut_end: bool = False
    filler: int = 0
    """How many ids at the end of the file are one id over and over, after the last document."""
    filler_id: int | None = None
    is_guess: bool = False
    """Whether nothing but its content says that the file holds only ids."""
    grid: Grid | None = None
    may_have_footer: bool = False
    """Whether such a file goes on after its last EOS."""


@dataclass(frozen=True)
class Flat:
    """A run of ids in a file, with its first ids at hand."""

    files: Files
    format: Format
    start: int
    tokens: int
    sample: Ids

    def read(self, token: int, count: int) -> Ids:
        return self.files["data"].array(self.sample.dtype, self.start + token * self.sample.itemsize, count)

    def last_ids(self, end: int, count: int) -> Ids:
        start = max(end - count, 0)
        return self.sample[start:end] if end <= len(self.sample) else self.read(start, end - start)


def find_edges(flat: Flat, options: ReadOptions) -> Edges:
    """Raise a `ShardFault` if the file has a header or a footer of an unknown kind."""
    if not flat.tokens:
        return Edges()
    assert options.tokens
    tail = flat.last_ids(flat.tokens, _TAIL_IDS)
    edges = Edges(
        opens_with_bos=_opens_with_bos(flat.sample, options),
        grid=_find_grid(flat, options),
        is_guess=not flat.start and options.tokens.header_bytes is None,
    )
    if flat.format.fills_files or edges.opens_with_bos or _is_piece_of_a_stream(flat, options):
        edges = _with_seams(flat, edges, int(tail[-1]), options)
    if filler := _count_filler(flat, edges, tail, options):
        edges = replace(edges, cut_end=False, filler=filler, filler_id=int(tail[-1]))
    if edges.is_guess and not edges.cut_start:
        _refuse_other_numbers(flat, options)
        foreign.refuse_records(flat.sample, len(flat.sample) == flat.tokens, (options.bos, options.eos))
        _refuse_header(flat, edges, options)
    if edges.is_guess and flat.sample.itemsize == 2 and flat.tokens > 4:
        _refuse_counts(flat, edges, tail, options)
    if edges.is_guess and not (edges.filler or edges.opens_with_bos or tail[-1] == options.eos):
        _refuse_footer(flat, tail, options)
        edges = replace(edges, may_have_footer=True)
    return edges


def _run_starts(ids: Ids, id: int | None) -> Ids:
    at = np.flatnonzero(ids == (-1 if id is None else id))
    return at[np.diff(at, prepend=-2) > 1]


def _find_grid(flat: Flat, options: ReadOptions) -> Grid | None:
    """Find whether the runs of one id after EOS all end at multiples of one length, which chance does not explain."""
    ids = flat.sample
    starts = _run_starts(ids[:-2], options.eos) + 1
    starts = starts[ids[starts] == ids[starts + 1]]
    if len(starts) < 2:
        return None
    values, counts = np.unique(ids[starts], return_counts=True)
    pad = int(values[counts.argmax()])
    others = np.append(np.flatnonzero(ids != pad), len(ids))
    ends = others[others.searchsorted(starts[ids[starts] == pad])]
    ends = ends[ends < len(ids)]
    length = int(np.gcd.reduce(ends, initial=flat.tokens))
    is_sure = length >= _SHORTEST_ROW and len(ends) * np.log(length) >= np.log(_UNLIKELY)
    return Grid(length, pad) if is_sure else None


def _opens_with_bos(sample: Ids, options: ReadOptions) -> bool:
    """Return whether BOS delimits the documents. Such a stream may still hold a few EOS, as filler or from text."""
    if options.bos in (None, options.eos):
        return False
    ends = len(_run_starts(sample, options.eos))
    return not ends or len(_run_starts(sample, options.bos)) > 4 * ends


def _is_piece_of_a_stream(flat: Flat, options: ReadOptions) -> bool:
    """Numbered files of one size were cut from one stream, wherever their documents end. The last may be smaller.

    Sizes do not matter where documents have a BOS, because the next file then shows whether it starts a new one.
    """
    files, size = flat.files, flat.files["data"].size
    before, after = (files[role].size if role in files else 0 for role in ("previous", "next"))
    if options.bos not in (None, options.eos) and options.bos in flat.sample:
        return True
    # The first of only two files has no other of its size. It was cut if it has a round number of ids, or if the second
    # shows that their writer closes its last document.
    if not before and (width := flat.sample.itemsize) <= after < size:
        is_closed = files["next"].array(flat.sample.dtype, after - width, 1)[0] == options.eos
        return bool(is_closed) or any(flat.tokens % step == 0 for step in _ROUND_SIZES)
    return size in (before, after) or (before > size and not after)


def _with_seams(flat: Flat, edges: Edges, last: int, options: ReadOptions) -> Edges:
    """Find whether the first document starts in the previous file, and whether the last ends in the next."""
    first, closed = int(flat.sample[0]), last == options.eos
    before, after = _neighbouring_ids(flat, "previous"), _neighbouring_ids(flat, "next")
    # Unless the format puts EOS first, an EOS at the start of a file closes the previous file's last one.
    openers = (options.bos, options.eos) if flat.format.eos_first or edges.opens_with_bos else (options.bos,)
    if before:
        follows_text = before[-1] != options.eos and any(before)
    else:
        follows_text = not closed and (flat.format.eos_first or (flat.format.fills_files and edges.opens_with_bos))
    return replace(
        edges,
        opens_with_bos=edges.opens_with_bos and (options.bos in flat.sample or not closed),
        cut_start=follows_text and first not in openers,
        cut_end=not closed and bool(after) and after[0] not in openers,
    )


def _neighbouring_ids(flat: Flat, role: str) -> list[int]:
    """Return the last two ids of the `previous` file or the first two of the `next`, or fewer if it has none."""
    file, width = flat.files.get(role), flat.sample.itemsize
    if file is None or (count := min((file.size - flat.start) // width, 2)) < 1:
        return []
    start = flat.start if role == "next" else file.size - count * width
    return list(file.array(flat.sample.dtype, start, count).tolist())


def _count_filler(flat: Flat, edges: Edges, tail: Ids, options: ReadOptions) -> int:
    """Count the run of one id with which the file ends, if that run follows the last document."""
    id, end = int(tail[-1]), flat.tokens
    if id == options.eos:
        return 0
    while not len(others := np.flatnonzero(tail != id)):
        end -= len(tail)
        if not end:
            return 0
        tail = flat.last_ids(end, min(4 * len(tail), _LONGEST_READ))
    count = flat.tokens - (end - len(tail) + int(others[-1]) + 1)
    if id == options.bos:
        # A file that is filled to the brim may end with the BOS of a document that it has no room for.
        return count if count > 1 else 0
    if tail[others[-1]] != options.eos:
        return 0
    if id == 0 or not 0 <= id < options.size or (options.bos != options.eos and flat.sample[0] == options.bos):
        return count
    # What follows the last EOS is a document if the delimiter comes first, or if the next file goes on with it.
    if flat.sample[0] == options.eos or (edges.cut_end and count < _SHORTEST_FILLER_AT_A_SEAM):
        return 0
    return count if count >= (_SHORTEST_FILLER_AT_A_CUT if flat.format.fills_files else 2) else 0


def _refuse_other_numbers(flat: Flat, options: ReadOptions) -> None:
    """Where EOS is id 0, a table of offsets seems to have one, and so do ids whose bytes are swapped."""
    ids = flat.sample
    if len(ids) >= _SHORTEST_ROW and ids[0] == options.eos and (ids[1:] > ids[:-1]).all():
        cause = "its numbers only rise, so it seems to be a table of offsets, not ids"
        raise ShardFault("other_format", cause, "Leave it out, or add --header-bytes 0 if it holds ids.")
    if len(ids) >= _SHORTEST_ROW and np.mean(ids >= options.size) > 0.1:
        swapped = ids.byteswap()
        if swapped.min() >= 0 and swapped.max() < options.size and options.eos in swapped:
            cause = "its ids are in the vocabulary only when they are read as big-endian"
            raise ShardFault("other_format", cause, "Swap their bytes with NumPy's `byteswap`, and save them again.")


def _refuse_header(flat: Flat, edges: Edges, options: ReadOptions) -> None:
    sample = flat.sample
    if sample[0] == options.bos and sample[0] != options.eos and sample[1:2].all():
        return
    starts = _run_starts(sample, options.bos if edges.opens_with_bos else options.eos)
    # A header may hold the delimiter's id by chance, as when that is 0.
    head = sample[: max(int(starts[0]) if len(starts) else 0, _TAIL_IDS // 8)]
    # A file with no delimiter and a file that starts with filler each get an error that says so.
    if (not len(starts) and len(sample) == flat.tokens) or len(head) < 4 or (head[:16] == head[0]).all():
        return
    evidence = foreign.find_structure(head.tobytes(), head, flat.files["data"].size, _last_lengths(starts))
    if evidence:
        raise foreign.unknown_header(evidence)
    first = sample[: int(starts[0])] if len(starts) else sample[:0]
    if len(set(first.tolist())) > 1:
        if edges.opens_with_bos:
            raise foreign.unknown_header(f"{len(first):,} ids stand before its first BOS")
        if ((first[:16] < 0) | (first[:16] >= options.size)).any() and int(sample[len(first) :].max()) < options.size:
            raise foreign.unknown_header("its first ids are not in the vocabulary")
    if options.bos not in (None, options.eos) and len(opening := np.flatnonzero(first == options.bos)):
        before = first[: opening[-1]]
        if len(set(before.tolist()) - {options.bos}) > 1 or 0 < len(before) == len(set(before.tolist())):
            raise foreign.unknown_header(f"{len(before):,} ids stand before the BOS of its first document")


def _refuse_counts(flat: Flat, edges: Edges, tail: Ids, options: ReadOptions) -> None:
    """Among 16-bit ids, a wider number reads as one id and then zeros, which may be text or EOS."""
    size, eos = flat.files["data"].size, options.eos
    if flat.sample[0] and not flat.sample[1] and not edges.cut_start:
        if _counts_documents(flat, int(flat.sample[0]), 2, flat.tokens, eos):
            raise foreign.unknown_header("its first number is the number of its documents")
        if eos == 0 and flat.sample[2] and not flat.sample[3]:
            lengths = np.diff(_run_starts(flat.sample, eos))
            if len(lengths) >= _FEWEST_COMPARED and np.median(lengths) > _SHORTEST_ROW:
                raise foreign.unknown_header("the bytes read as small 32-bit numbers")
    for ids in 2, 4:
        end, (value, *rest) = flat.tokens - ids, tail[-ids:].tolist()
        if tail[-ids - 1] != eos or not value or any(rest) or edges.cut_end:
            continue
        if (value == end and end > _SHORTEST_ROW) or _counts_documents(flat, value, 0, end, eos):
            raise foreign.unknown_footer("it is the number of the ids or of the documents", size - 2 * ids)


def _counts_documents(flat: Flat, count: int, start: int, end: int, eos: int) -> bool:
    """Return whether exactly `count` documents end between two tokens. Reading stops as soon as there are more."""
    found = 0
    for token in range(start, end, _LONGEST_READ):
        # The pieces overlap by one id, so that each EOS is seen with the id before it.
        is_eos = flat.read(token, min(_LONGEST_READ + 1, end - token)) == eos
        found += int(np.count_nonzero(is_eos[1:] & ~is_eos[:-1]))
        if found > count:
            return False
    return found == count >= _FEWEST_COUNTED


def _last_lengths(starts: Ids) -> Ids:
    """Return the lengths of a few documents that are far enough from the start to be no part of a header."""
    return np.diff(starts[-6:-1])


def _refuse_footer(flat: Flat, tail: Ids, options: ReadOptions) -> None:
    ends = np.flatnonzero(tail == options.eos)
    if not len(ends) or len(rest := tail[ends[-1] + 1 :]) < 2 or rest[0] == options.bos or (rest == rest[0]).all():
        return
    size = flat.files["data"].size
    evidence = foreign.find_structure(rest.tobytes(), rest, size, np.diff(ends[-6:-1]))
    if not evidence and options.bos is not None and (tail[ends[:-1] + 1] == options.bos).any():
        evidence = "it has neither the BOS nor the EOS that the documents have"
    if evidence:
        raise foreign.unknown_footer(evidence, size - rest.nbytes)
