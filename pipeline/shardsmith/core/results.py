"""What each command reports, as plain data: the value of its function and the object of `--json`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, field, structs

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


def _zero() -> Any:
    """Return a default that `omit_defaults` still writes."""
    return field(default_factory=int)


class Counts(Struct, kw_only=True, omit_defaults=True):
    """What became of the rows. Always `rows == kept + rejected + filtered`."""

    rows: int = _zero()
    kept: int = _zero()
    rejected: int = _zero()
    filtered: int = 0
    """The rows that a filter left out on purpose. A zero is not stored, so that older files keep their bytes."""
    tokens: int = _zero()
    """The tokens of the kept documents, with BOS and EOS and without padding."""
    text_bytes: int = _zero()
    normalized: int = _zero()
    """The kept documents that came back only up to the tokenizer's normalization."""
    unknown_tokens: int = _zero()
    trained_tokens: int = _zero()
    """The tokens that have a label, which is all of them unless there is a loss mask."""
    eos_inside: int = _zero()
    """The kept token rows that hold an EOS before their end."""
    # With `dict` itself as the factory, `omit_defaults` would leave an empty one out of the manifest.
    rejects: dict[str, int] = field(default_factory=lambda: {})  # noqa: PIE807
    repairs: dict[str, int] = field(default_factory=lambda: {})  # noqa: PIE807


_NUMBERS = [each.name for each in structs.fields(Counts) if each.type is int]


def add_to(counts: Counts, more: Counts) -> None:
    for name in _NUMBERS:
        setattr(counts, name, getattr(counts, name) + getattr(more, name))
    for sums, added in (counts.rejects, more.rejects), (counts.repairs, more.repairs):
        for name, count in added.items():
            sums[name] = sums.get(name, 0) + count


def total(parts: Iterable[Counts]) -> Counts:
    # There may be a part for each of a million files, so each field is summed in one call.
    parts, counts = list(parts), Counts()
    for name in _NUMBERS:
        setattr(counts, name, sum(map(attrgetter(name), parts)))
    for name in "rejects", "repairs":
        sums: Counter[str] = Counter()
        for each in filter(None, map(attrgetter(name), parts)):
            sums.update(each)
        setattr(counts, name, dict(sorted(sums.items())))
    return counts


class Estimate(Struct):
    """The work that a dry run found still to do, scaled up from a sample."""

    units: int
    input_bytes: int
    rows: int
    tokens: int
    shard_bytes: int
    rejects: dict[str, int]


class Result(Counts, kw_only=True, omit_defaults=False):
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
    """Where the chat template came from, if an input holds conversations."""
    ignored_files: list[str]
    """Markers and hidden files among the inputs."""
    unreadable_files: dict[str, str]
    """The cause for each source that could not be read."""
    shards_written: int
    shards_skipped: int
    tokens_written: int
    retokenized: int = 0
    """The kept documents that a migration, or a repair from another tokenizer, encoded again."""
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
    """An estimate from `sampled` documents, if the verdict is `partial`."""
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
    """The number of stored rows."""
    tokens: int


class MixtureSource(Struct, kw_only=True):
    """What a source of a mixture has for training, and what all phases together take from it."""

    name: str
    available_documents: int
    available_tokens: int
    """The tokens of one epoch: those that are left after exclusion, conditions and the validation split."""
    longest_document: int
    target_tokens: int
    tokens: int
    documents: int
    """Each copy of a document counts."""
    epochs: float
    val_documents: int
    val_tokens: int


class MixtureShare(Struct):
    """What one phase takes from one source."""

    weight: float
    """The share of the phase's tokens that was asked for. The weights of a phase add up to 1."""
    target_tokens: int
    tokens: int
    documents: int
    epochs: float


class MixturePhase(Struct):
    name: str | None
    shares: list[MixtureShare]
    """One for each source, in their order."""

    @property
    def tokens(self) -> int:
        return sum(share.tokens for share in self.shares)


class Mixture(Struct, kw_only=True):
    sources: list[MixtureSource]
    phases: list[MixturePhase]
    """A mixture that lists no phases has one, without a name."""
    excluded: int
    """The documents that --exclude left out."""
    unmatched: int
    """The documents that a condition left out."""
    without_val_by: int
    """The documents that have no value in the column of --val-by."""

    @property
    def unsampled(self) -> int:
        """The training documents that the budget had no room for."""
        return sum(max(source.available_documents - source.documents, 0) for source in self.sources)

    @property
    def left_out(self) -> int:
        return self.excluded + self.unmatched + self.unsampled

    @property
    def stored_documents(self) -> int:
        return sum(source.documents + source.val_documents for source in self.sources)

    @property
    def stored_tokens(self) -> int:
        return sum(source.tokens + source.val_tokens for source in self.sources)


class Packing(Result, kw_only=True):
    """The result of `pack`. Its `rows` are the documents of the inputs, and every further copy that a mixture makes."""

    origins: list[str]
    seed: int
    seq_len: int | None
    strategy: str | None
    splits: dict[str, SplitCounts]
    """`train`, and `val` if one was asked for."""
    padding_tokens: int
    padding_share: float
    """The share of the stored ids that is padding."""
    cut_documents: int
    """The documents that lie in more than one row."""
    mixture: Mixture | None = None
    """It is None if every document of the inputs was taken once, unless this is a dry run."""
    dry_run: bool = False
    missing_ids: list[str] = []
    """The ids of --exclude that no input has."""


class OutputCopies(Struct, kw_only=True):
    """What `dedup` found in one of its inputs."""

    path: str
    documents: int
    tokens: int
    exact_duplicates: int
    near_duplicates: int
    dropped_tokens: int


class Deduplication(Struct, kw_only=True):
    """The result of `dedup`."""

    output: str
    """The drop list."""
    similarity: float | None
    documents: int
    tokens: int
    dropped: int
    """The entries of the drop list, which are the exact and the near duplicates."""
    exact_duplicates: int
    near_duplicates: int
    dropped_tokens: int
    inputs: list[OutputCopies]
    executor: str
    resumed_units: int
    """The units of work that an interrupted run had finished."""
    seconds: float


class Leak(Struct, kw_only=True):
    """How much of one evaluation file the outputs hold."""

    path: str
    rows: int
    checked_rows: int
    """The rows that have an item. The others have no text that is telling enough to look for."""
    leaked_rows: int
    """The rows with an item that some document holds."""
    share: float
    """`leaked_rows` divided by `rows`."""
    fields: list[str]
    """The fields that the items came from."""
    items: int
    leaked_items: int
    documents: int
    """The documents that hold one of its items."""


class Decontamination(Struct, kw_only=True):
    """The result of `decontaminate`."""

    output: str
    """The drop list."""
    inputs: list[str]
    documents: int
    tokens: int
    dropped: int
    """The documents in the drop list."""
    dropped_tokens: int
    entries: int
    """The rows of the drop list. A document has one for each item that it holds."""
    benchmarks: list[Leak]
    ignored_files: list[str]
    """The files in the folders of `against` that were passed over."""
    executor: str
    resumed_units: int
    notes: list[str]
    seconds: float


class Finding(Struct, kw_only=True):
    """One kind of fault in one shard, or in the shards as a whole."""

    kind: str
    shard: str | None = None
    document: int | None = None
    """The first row with this fault, from 0 in its shard."""
    count: int = 1
    cause: str
    remedy: str


class RepeatedSpan(Struct, kw_only=True):
    """The longest run of a repeated span in one document."""

    shard: str
    sequence: int
    """The row of the shard in which the document starts, from 0."""
    source: str | None = None
    """The source, row and id are given for an output of shardsmith that is not packed."""
    row: int | None = None
    id: str | None = None
    start: int
    end: int
    period: int
    """The number of tokens in the span. It repeats from the document's token `start` to the one before `end`."""
    text: str


class Verification(Struct, kw_only=True):
    ok: bool
    path: str
    tokenizer: str | None = None
    special_tokens: SpecialTokens | None = None
    formats: list[str] = []
    shards: int = 0
    documents: int = 0
    conversations: int = 0
    """The documents that were checked as conversations."""
    tokens: int = 0
    """The stored tokens, without padding."""
    reencoded_tokens: int = 0
    highest_id: int | None = None
    verdict: Verdict | None = None
    """What the named tokenizer means for the output, if it is one of shardsmith."""
    repetitive_documents: int | None = None
    """With `deep`, the number of documents that hold a long run of a repeated span."""
    repeated_spans: list[RepeatedSpan] = []
    """The 20 longest of those runs."""
    drop_list: str | None = None
    """The file to which those documents were written."""
    unused_ids: list[int] = []
    """With `deep`, the ids that never occur, with those of added tokens first."""
    rare_ids: list[int] = []
    """Likewise the ids that occur 1 to 9 times."""
    ignored_files: list[str] = []
    findings: list[Finding]
    notes: list[str] = []
    """What is worth a look, but is no reason to fail."""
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
    """What each file says, for each role."""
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
