"""What each command reports, as plain data: the value of its function and the object of `--json`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, structs

if TYPE_CHECKING:
    from ray.data import Dataset


class Token(Struct, frozen=True):
    text: str
    id: int
    origin: str
    """The option or file that named this token."""


class SpecialTokens(Struct, frozen=True):
    bos: Token | None
    eos: Token
    pad: Token


class Counts(Struct, kw_only=True):
    """Always `rows == kept + rejected`."""

    rows: int = 0
    kept: int = 0
    rejected: int = 0
    tokens: int = 0
    """With BOS and EOS, without padding."""
    text_bytes: int = 0
    normalized: int = 0
    """Kept documents that came back only up to the tokenizer's normalization."""
    unknown_tokens: int = 0
    trained_tokens: int = 0
    """Those with a label, which is all of them unless there is a loss mask."""
    eos_inside: int = 0
    """Kept token rows that hold an EOS before their end."""
    rejects: dict[str, int] = {}
    repairs: dict[str, int] = {}


_NUMBERS = [field.name for field in structs.fields(Counts) if field.type is int]


def add_to(counts: Counts, more: Counts) -> None:
    for name in _NUMBERS:
        setattr(counts, name, getattr(counts, name) + getattr(more, name))
    for sums, added in (counts.rejects, more.rejects), (counts.repairs, more.repairs):
        for name, count in added.items():
            sums[name] = sums.get(name, 0) + count


def total(parts: Iterable[Counts]) -> Counts:
    counts = Counts()
    for part in parts:
        add_to(counts, part)
    counts.rejects, counts.repairs = dict(sorted(counts.rejects.items())), dict(sorted(counts.repairs.items()))
    return counts


class Estimate(Struct):
    """The work that a dry run found still to do, scaled up from a sample."""

    units: int
    input_bytes: int
    rows: int
    tokens: int
    shard_bytes: int
    rejects: dict[str, int]


class Result(Counts, kw_only=True):
    """The counts cover the whole output, including the work of earlier runs."""

    output: str
    format: str
    dtype: str
    complete: bool = False
    tokenizer: str
    special_tokens: SpecialTokens
    executor: str
    files: int
    input_formats: list[str]
    text_columns: list[str]
    chat_template: str | None
    """Where it came from, if an input holds conversations."""
    ignored_files: list[str]
    """Markers and hidden files among the inputs."""
    unreadable_files: dict[str, str]
    """Source -> cause."""
    shards_written: int
    shards_skipped: int
    tokens_written: int
    retokenized: int = 0
    """By a migration, or a repair from another tokenizer: kept documents that were encoded again."""
    seconds: float
    notes: list[str]
    estimate: Estimate | None = None


Verdict = Literal["identical", "metadata", "remap", "partial", "retokenize"]


class Example(Struct):
    source: str
    row: int
    before: list[str]
    """The pieces around the first difference."""
    after: list[str]


class Comparison(Struct, kw_only=True):
    """What a tokenizer change means for an output."""

    verdict: Verdict
    holds: bool
    """Whether the stored ids are those that the new tokenizer would give."""
    path: str
    old_tokenizer: str
    tokenizer: str
    changes: list[str]
    documents: int
    changed_documents: int | None = None
    """For `partial`: an estimate, from `sampled` documents."""
    sampled: int = 0
    examples: list[Example] = []
    seconds: float = 0.0


class Migration(Result, kw_only=True):
    verdict: Verdict
    changes: list[str]
    parent: str
    needs_source: int
    """Documents that only their source could give, when it was not there."""
    changed_sources: list[str]
    missing_sources: list[str]


class SplitCounts(Struct):
    shards: int
    documents: int
    sequences: int
    """Stored rows."""
    tokens: int


class Packing(Result, kw_only=True):
    """Its `rows` are the documents of the inputs, and all of them are kept."""

    origins: list[str]
    seed: int
    seq_len: int | None
    strategy: str | None
    splits: dict[str, SplitCounts]
    """`train`, and `val` if one was asked for."""
    padding_tokens: int
    padding_share: float
    """Of the stored ids."""
    cut_documents: int
    """Those that lie in more than one row."""


class Finding(Struct, kw_only=True):
    """One kind of fault in one shard, or in the shards as a whole."""

    kind: str
    shard: str | None = None
    document: int | None = None
    """The first row with this fault, from 0 in its shard."""
    count: int = 1
    cause: str
    remedy: str


class Verification(Struct, kw_only=True):
    ok: bool
    path: str
    tokenizer: str | None = None
    special_tokens: SpecialTokens | None = None
    formats: list[str] = []
    shards: int = 0
    documents: int = 0
    conversations: int = 0
    """Those of the documents to which the rules for chat were applied."""
    tokens: int = 0
    """As stored, without padding."""
    reencoded_tokens: int = 0
    highest_id: int | None = None
    verdict: Verdict | None = None
    """For an output of ours and a tokenizer that was named."""
    ignored_files: list[str] = []
    findings: list[Finding]
    notes: list[str] = []
    """Worth a look, but no reason to fail."""
    seconds: float = 0.0


class Symptom(Struct, kw_only=True):
    """Something about a tokenizer that can go wrong in training."""

    kind: str
    severity: Literal["error", "warning", "note"]
    fact: str
    risk: str
    fix: str


class Diagnosis(Struct, kw_only=True):
    ok: bool
    """Whether no finding is an error."""
    tokenizer: str
    model: str
    bos: Token | None
    eos: Token | None
    """None when the files do not settle it."""
    pad: Token | None
    declared: dict[str, list[Token]]
    """Role -> what each file says."""
    base_vocabulary: int
    with_added_tokens: int
    vocabulary_size: int
    """The highest id plus one."""
    embedding_rows: int | None
    suggested_rows: int
    gaps: int
    id_bits: int
    dropped_bytes: list[int]
    chat_template: str | None
    sample: list[tuple[str, bool]]
    """A conversation as the template renders it, in stretches that are trained or not."""
    further_samples: dict[str, list[tuple[str, bool]]]
    """The same for a row with `reasoning`, and for one with `tools`, where the template can render those."""
    rejected_samples: dict[str, str]
    """Why `run` would reject such a row, or one form of it."""
    findings: list[Symptom]


@dataclass(frozen=True)
class Tokenized:
    """Both datasets are views of one computed result, so they may be used any number of times."""

    rows: "Dataset"
    """`input_ids` and the other columns of a Parquet shard, beside the input's columns but for its text."""
    rejects: "Dataset"
    """The input's rows as they were, with `reject_reason` and `reject_detail`."""
    counts: Counts
    special_tokens: SpecialTokens
    notes: list[str]
