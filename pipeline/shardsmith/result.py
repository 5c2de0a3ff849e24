"""What a run reports, as plain data: the value of `shardsmith.run()` and the object of `--json`."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct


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
    rejects: dict[str, int] = {}
    repairs: dict[str, int] = {}


def total(parts: Iterable[Counts]) -> Counts:
    numbers: Counter[str] = Counter()
    rejects: Counter[str] = Counter()
    repairs: Counter[str] = Counter()
    for part in parts:
        for name in Counts.__struct_fields__:
            if isinstance(value := getattr(part, name), int):
                numbers[name] += value
        rejects.update(part.rejects)
        repairs.update(part.repairs)
    return Counts(**numbers, rejects=dict(sorted(rejects.items())), repairs=dict(sorted(repairs.items())))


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
    complete: bool = False
    tokenizer: str
    special_tokens: SpecialTokens
    executor: str
    files: int
    text_columns: list[str]
    ignored_files: list[str]
    """Markers and hidden files among the inputs."""
    unreadable_files: dict[str, str]
    """Source -> cause."""
    shards_written: int
    shards_skipped: int
    tokens_written: int
    seconds: float
    notes: list[str]
    estimate: Estimate | None = None
