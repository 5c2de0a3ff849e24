"""What `show` and `report` return."""

from typing import Literal

from msgspec import Struct

from shardsmith.config.options import Split
from shardsmith.core.results import Counts, Mixture
from shardsmith.viewing.drop_views import DropReason


class Reject(Struct):
    source: str
    row: int
    id: str | None
    reason: str
    detail: str
    excerpt: str


class Reason(Struct):
    name: str
    count: int
    examples: list[Reject]


class Stretch(Struct, kw_only=True):
    """Consecutive tokens of a document in one sequence. Each list has an item for each token."""

    piece: int
    sequence: int
    """The row of the shard, from 0."""
    offset: int
    """The index of the first token in the shard, counting padding."""
    position: int
    """The index of the first token in the document."""
    ids: list[int]
    tokens: list[str]
    """A character belongs to the token that has its last byte, so a token with only earlier bytes is empty."""
    special: list[bool]
    trained: list[bool]
    text: str
    padding: int
    """How many padding tokens follow it."""


class Mark(Struct, kw_only=True):
    """The token that --offset points at."""

    offset: int
    """The index of the token in its shard."""
    sequence: int
    position: int | None
    """The index of the token in its document. None for padding, which is shown with the document before it."""
    id: int
    token: str
    trained: bool


class Document(Struct, kw_only=True):
    source: str
    row: int
    id: str | None
    origin: str | None
    """The output that it was packed from."""
    exact: bool | None
    shard: str
    place: int
    """The number of its shard in the manifest, from 0."""
    split: Split | None
    """None unless the output has a validation split."""
    length: int
    """The number of its tokens, whether shown or not, without padding."""
    pieces: int
    stretches: list[Stretch]
    mark: Mark | None
    mix_source: str | None = None
    mix_phase: str | None = None
    mix_repeat: int | None = None
    """In a mixture, the names of its source and its phase, and how many copies of it came before."""
    steps: list[int] | None = None
    """With `global_batch`, the training steps that hold a token of it. With `step`, only that step."""
    batch_sequence: int | None = None
    """With `step`, the sequence of the global batch that holds this piece of it, from 0."""


class Showing(Struct, kw_only=True):
    path: str
    documents: list[Document] = []
    rejects: list[Reason] = []
    drops: list[DropReason] = []
    """The entries of a drop list, by reason."""
    notes: list[str] = []
    masked: bool = False
    """Whether the shards hold a loss mask."""
    pad: str | None = None
    color: Literal["auto", "always", "never"]
    """The `color` option, for the code that prints this result."""


class Outlier(Struct):
    shard: str
    place: int
    """The number of the shard in the manifest, from 0."""
    source: str
    value: float


class Report(Struct, kw_only=True):
    path: str
    """The output that the page describes."""
    page: str
    verdict: Literal["complete", "damaged"]
    """`damaged` if a file that the manifest lists is missing or has another size."""
    notes: list[str]
    """What is damaged, then what is worth a look."""
    counts: Counts
    shards: int
    outliers: list[Outlier]
    """The shards that stand out, the furthest from the median first."""
    mixture: Mixture | None = None
    tokens_by_column: dict[str, dict[str, int]] = {}
    """For each kept column that was counted, the tokens of each value. The largest comes first."""
    documents_by_column: dict[str, dict[str, int]] = {}
