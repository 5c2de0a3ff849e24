"""The arithmetic of a mixture: how many tokens each source must give in each phase.

Fractions keep it exact, so that a source which is to be taken whole is taken whole.
"""

import math
from fractions import Fraction

from shardsmith.core.errors import ConfigError, some_of
from shardsmith.core.recipe import MixtureRecipe, PhaseRecipe


class BadMixture(ConfigError):
    """The inputs cannot give the mixture. This is raised before any shard is written."""


def _exact(number: float) -> Fraction:
    """Return the number that the user wrote: 0.1 is a tenth, and not the float that is nearest to it."""
    return Fraction(repr(number))


def shares_of(phase: PhaseRecipe, available: list[int]) -> list[Fraction]:
    weights = list(map(_exact, phase.weights or available))
    return [weight / sum(weights) for weight in weights]


def _largest_budget(mixture: MixtureRecipe, shares: list[Fraction], available: list[int]) -> Fraction:
    limits = (_exact(source.max_epochs) * tokens for source, tokens in zip(mixture.sources, available, strict=True))
    return min(limit / share for limit, share in zip(limits, shares, strict=True) if share)


def compute_targets(mixture: MixtureRecipe, available: list[int]) -> list[list[int]]:
    """Return the tokens that each source is to give, for each phase. `available` has each source's training tokens."""
    targets = []
    for phase in mixture.phases:
        shares = shares_of(phase, available)
        budget = phase.tokens or _largest_budget(mixture, shares, available)
        targets.append([math.floor(budget * share) for share in shares])
    return targets


def check_budget(mixture: MixtureRecipe, available: list[int], names: list[str]) -> None:
    """Refuse a mixture that needs an empty source, or more epochs of a source than it is allowed."""
    for number, name in enumerate(names):
        if not available[number] and any(phase.weights and phase.weights[number] for phase in mixture.phases):
            raise BadMixture(
                f"The source {name} has a weight, but no document of it is left to train on. "
                "Check the conditions, --exclude and --val-fraction, or give it the weight 0."
            )
    if not any(available):
        raise BadMixture("No document is left to train on. Check --where, --exclude and --val-fraction.")
    needed = list(map(sum, zip(*compute_targets(mixture, available), strict=True)))
    over = {
        number: Fraction(needed[number], available[number])
        for number, source in enumerate(mixture.sources)
        if needed[number] > _exact(source.max_epochs) * available[number]
    }
    if not over:
        return
    causes = (
        f"{_rounded_up(epochs)} epochs of {names[number]} ({needed[number]:,} tokens of its {available[number]:,}), "
        f"where the limit is {mixture.sources[number].max_epochs:g}"
        for number, epochs in over.items()
    )
    smaller = "the `tokens` of the phases"
    if mixture.phases[0].name is None:
        largest = _largest_budget(mixture, shares_of(mixture.phases[0], available), available)
        smaller = f"--tokens to {math.floor(largest):_}"
    own_limit = " or the source's own `max_epochs`" if mixture.sources[0].name is not None else ""
    raise BadMixture(
        f"The budget needs {some_of(causes, 5)}. Raise --max-epochs{own_limit} to {_rounded_up(max(over.values()))}, "
        f"lower {smaller}, or change the weights."
    )


def _rounded_up(epochs: Fraction) -> str:
    return f"{math.ceil(epochs * 100) / 100:.2f}"
