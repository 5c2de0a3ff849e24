"""A property that is computed once, for objects of which each thread has its own."""

from contextlib import nullcontext
from functools import cached_property
from typing import TypeVar

_Value = TypeVar("_Value")


class lazy(cached_property[_Value]):
    """In Python 3.11 a `cached_property` has one lock for all instances, so threads would compute it in turn."""

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        self.lock = nullcontext()
