"""Which ids belong to which training step."""

from collections.abc import Callable
from dataclasses import dataclass

from shardsmith.core.errors import ConfigError
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import Shard


@dataclass(frozen=True)
class Schedule:
    """Step `n` takes the `global_batch` sequences from number `n * global_batch` on, in stored order."""

    seq_len: int
    global_batch: int
    steps: int

    @property
    def step_ids(self) -> int:
        return self.global_batch * self.seq_len

    def find_steps(self, start: int, stop: int) -> range:
        """Return the steps that hold an id of this span of the stream."""
        return range(start // self.step_ids, min((stop - 1) // self.step_ids + 1, self.steps))


def require_shuffled(output: DatasetReader) -> None:
    if not output.head.recipe.packing:
        raise ConfigError(
            f"{output.folder} is not shuffled, so a model would train on one input file after another. "
            f"Run `shardsmith pack {output.folder} -o PACKED`, and read that output instead."
        )


def plan_steps(
    output: DatasetReader, shards: list[Shard], global_batch: int, seq_len: int | None, spell: Callable[[str], str]
) -> Schedule:
    """Divide these shards of a packed output into steps. `spell` gives an option's name as the caller writes it."""
    recipe = output.head.recipe
    if recipe.seq_len and seq_len not in (None, recipe.seq_len):
        raise ConfigError(
            f"{output.folder} holds sequences of {recipe.seq_len:,} ids, so it cannot give ones of {seq_len:,}. "
            f"Drop {spell('seq_len')}, or pack the data again with that length."
        )
    seq_len = recipe.seq_len or seq_len
    if seq_len is None:
        raise ConfigError(
            f"{output.folder} holds whole documents of any length. "
            f"Give {spell('seq_len')} to say how long a sequence is."
        )
    sequences = sum(shard.stored_ids(recipe) for shard in shards) // seq_len
    if sequences < global_batch:
        raise ConfigError(
            f"This split of {output.folder} has {sequences:,} sequence(s) of {seq_len:,} ids, which do not fill one "
            f"batch of {global_batch:,}. Lower {spell('global_batch')}, or pack more data."
        )
    return Schedule(seq_len, global_batch, sequences // global_batch)
