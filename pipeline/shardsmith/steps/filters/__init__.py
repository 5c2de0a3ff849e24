"""Filters leave rows out on purpose. Those rows count as `filtered`, and spend none of the reject budget.

A filter is a module here with a function `keep(batch, setting) -> Flags`, and a field of that name in `FilterConfig`.
It sees the rows as they were read, before any other step.
"""

from functools import partial
from importlib import import_module
from typing import Any

from shardsmith.core.batch import Batch
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.steps import Step


def filter_steps(recipe: Recipe) -> list[Step]:
    return [partial(_apply, name=name, setting=setting) for name, setting in (recipe.filters or {}).items()]


def is_filter(step: Step) -> bool:
    return isinstance(step, partial) and step.func is _apply


def _apply(batch: Batch, name: str, setting: Any, ledger: Ledger) -> Batch:
    return ledger.filter(batch, import_module(f"{__name__}.{name}").keep(batch, setting))
